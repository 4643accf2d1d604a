"""The kernels worth trying, and the plans that need no knowledge of the rows."""

from functools import cache

from gsparse.core.precision import Precision
from gsparse.ops.spgemm.plan import ANY, Bin, Sizes, SpgemmPlan
from gsparse.runtime.device import Hardware

_MERGES = tuple(Bin("merge", 1, ways=ways) for ways in (4, 8, 16))
# The key says whether these kernels fill or count. The planner adds their limits.
KERNELS = {
    False: (
        *_MERGES[:2],
        *(Bin("hash", 32, lanes=lanes) for lanes in (0, 8, 32)),
        Bin("hash", 128),
        *(Bin("bitmap", team) for team in (32, 64, 128, 256, 512, 1024)),
        Bin("bitmap", 32, lanes=32),
        Bin("bitmap", 1024, lanes=8),
        *(Bin("dense", team) for team in (128, 256, 512, 1024)),
        Bin("dense", 32, lanes=32),
    ),
    True: (
        *_MERGES,
        Bin("hash", 32, entries=64, lanes=8),
        *(Bin("hash", 32, entries=256, lanes=lanes) for lanes in (0, 32)),
        *(Bin("hash", team, entries=8 * team) for team in (64, 128, 512)),
        *(Bin("bitmap", team) for team in (32, 64, 128, 256, 512, 1024)),
        Bin("bitmap", 32, lanes=32),
        Bin("bitmap", 1024, lanes=8),
        *(Bin("dense", team) for team in (128, 512, 1024)),
        *(Bin("dense", team, lanes=32) for team in (32, 128)),
    ),
}
PANELS = (Bin("panel", 256, lanes=32), Bin("panel", 256, lanes=8), Bin("panel", 512))
PACKING = Bin("panel", 128, lanes=32)
_FEW_PRODUCTS, _NARROW = 2**20, 2**15
_PARTS = (1, 2, 4, 8, 16, 32, 64)


def capacities(kernel: Bin, fills: bool) -> dict[str, int | None]:
    """Return the limits that size a kernel's shared memory, each with its unit. None stands for a power of two."""
    match kernel.accumulator:
        case "merge":
            return {"entries": 1} if fills else {}
        case "hash":
            return {} if fills else {"entries": None}
        case "bitmap":
            return {"span": 1024, "entries": 32} if fills else {"span": 1024}
    return {"span": 32}


def rounded(limit: int, unit: int | None) -> int:
    return -(-limit // unit) * unit if unit else 1 << (max(limit, 32) - 1).bit_length()


def default_plan(sizes: Sizes, precision: Precision, hardware: Hardware) -> SpgemmPlan:
    """Return the plan that sizes alone suggest. If B's mean row gives each place in C many products, use a panel."""
    rows, inner, width, a_entries, b_entries = sizes
    if a_entries * b_entries >= inner * rows * max(4 * width, 2048):
        teams = 8 * hardware.multiprocessors
        parts = max(
            each for each in _PARTS if each == 1 or (rows * each <= 2 * teams and a_entries >= 128 * rows * each)
        )
        for panel in (PANELS[b_entries < 16 * inner], PANELS[-1]):
            plan = _panel_plan(panel, parts, width)
            leaves_room = 3 * plan.counting[0].shared_bytes(precision.itemsize, False) <= hardware.shared_bytes
            if leaves_room and not plan.unsupported(sizes, precision):
                return plan
    if a_entries * b_entries <= _FEW_PRODUCTS * inner and 0 < width <= _NARROW:
        return small_plan(rounded(width, 4096), precision, hardware)
    return general_plan(hardware, precision)


def panel_plans(sizes: Sizes, precision: Precision, hardware: Hardware) -> list[SpgemmPlan]:
    plans = (_panel_plan(panel, parts, sizes.width) for panel in PANELS for parts in _PARTS)
    return [plan for plan in plans if plan.fits(precision, hardware) and not plan.unsupported(sizes, precision)]


@cache
def general_plan(hardware: Hardware, precision: Precision) -> SpgemmPlan:
    """Return a plan with a bin for every kind of row. It launches those that the survey finds in use."""
    counting = (
        Bin("merge", 1, ways=8, products=64),
        Bin("bitmap", 32, products=2**11, span=2**16, spread=64),
        Bin("hash", 32, products=2**9, entries=512),
        Bin("bitmap", 256, products=2**17, span=2**17),
        Bin("hash", 128, products=2**14, entries=2048),
    )
    filling = (
        Bin("merge", 1, ways=8, products=64, entries=32),
        Bin("hash", 32, products=2**10, entries=256),
        Bin("dense", 128, products=2**14, span=2**12),
        Bin("dense", 512, products=2**17, span=2**14 - 2**11, spread=8),
        Bin("bitmap", 128, products=2**13, entries=2048, span=2**16),
        Bin("hash", 128, products=2**14, entries=1024),
        Bin("dense", 1024, span=2**14, spread=8),
        Bin("bitmap", 512, products=2**16, entries=4096, span=2**17),
        Bin("hash", 512, products=2**16, entries=4096),
    )
    phases = (
        (*(each for each in bins if each.fits(fills, precision, hardware)), last_bin(fills, precision, hardware))
        for bins, fills in ((counting, False), (filling, True))
    )
    return SpgemmPlan(*phases)  # type: ignore[arg-type]


def last_bin(fills: bool, precision: Precision, hardware: Hardware) -> Bin:
    """Return the bin that serves any row, with as much shared memory as the GPU allows."""
    last = Bin("bitmap", 1024, entries=2**13 if fills else ANY, span=2**19 if fills else 2**20, is_last=True)
    while not last.fits(fills, precision, hardware):
        if fills and last.entries * (4 + precision.itemsize) > last.span // 4:
            last = last._replace(entries=last.entries // 2)
        else:
            last = last._replace(span=last.span // 2)
    return last


@cache
def small_plan(span: int, precision: Precision, hardware: Hardware) -> SpgemmPlan:
    """Return a plan for products whose launches take longer than their work."""
    counting = Bin("bitmap", 64, products=2**14, span=span)
    filling = (
        counting._replace(products=2**11, entries=256),
        Bin("bitmap", 256, products=2**16, entries=4096, span=span),
    )
    last_counting, last_filling = (last_bin(fills, precision, hardware) for fills in (False, True))
    return SpgemmPlan((counting, last_counting), (*filling, last_filling), blind=True)


def _panel_plan(panel: Bin, parts: int, width: int) -> SpgemmPlan:
    return SpgemmPlan((panel._replace(span=width),), (PACKING,), blind=True, parts=parts)
