"""A plan's kernels: their text, and launchers that are built once."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, lru_cache
from itertools import compress
from pathlib import Path

import numpy as np

from gsparse.core.launch import Field, LaunchConfig, Struct
from gsparse.core.precision import Precision
from gsparse.core.templates import make_renderer
from gsparse.ops.spgemm.mailbox import Mailbox
from gsparse.ops.spgemm.plan import ANY, LIMITS, MOST_BINS, Bin, SpgemmPlan
from gsparse.runtime.device import RESERVED_SHARED_BYTES, Device, Hardware, Launcher

STEP_THREADS = 256  # of the kernels that serve all rows
MOST_TILES = 1024  # of rows, one for each block that regroups them
_STEP_SHARED_BYTES = 512
_MOST_BLOCKS = 2**20  # past this, blocks loop
_BLIND_WAVES = 4
_KEPT_PLANS, _KEPT_LAUNCHERS = 1024, 64

_OPERAND = Struct(
    "Operand",
    Field("const Index*", "offsets"),
    Field("const Index*", "columns"),
    Field("const Value*", "values"),
    Field("u32", "rows, entries"),
)
# These members change from call to call. They begin the parameters of every kernel.
CALL_PARAMS = Struct(
    "Params",
    Field(_OPERAND, "a, b"),
    Field("Tally*", "tally"),
    Field("u64*", "mailbox", "the tally's copy, in the host's memory"),
    Field("Row*", "rows"),
    Field("u64*", "tiles", "one more than the entries in each tile of rows, or 0 until that is known"),
    Field("u32*", "lists", "the rows of each bin, a.rows apart"),
    Field("Value*", "panel", "dense rows of C, each in several parts"),
    Field("u64", "width", "the columns of B and C"),
    Field("u64", "most_entries", "the largest C that the device could hold"),
    Field("Index*", "c_offsets"),
    Field("Index*", "c_columns"),
    Field("Value*", "c_values"),
    Field("u64", "c_columns_known", "whether an earlier call found them, so that they are read and not written"),
)
STEP_PARAMS = Struct(
    "Params",
    *CALL_PARAMS.fields,
    Field("u32", "size", "for the survey, the lanes that share a row; else the rows in a tile"),
    Field("u32", "row_blocks", "the survey's blocks that look at rows, while the others check the operands"),
    Field("u64", "tells_host"),
    Field(Struct("Limits", Field("u32", ", ".join(LIMITS))), "limits", "the last bin has no limits", MOST_BINS),
)
BIN_PARAMS = Struct(
    "Params",
    *CALL_PARAMS.fields,
    Field("u32", "size", "the bin's rows, or 0 if only the tally knows them"),
    Field("u32", "bin"),
    Field("u32", "span, entries", "what a team's shared memory has room for"),
    Field("u32", "team_bytes"),
    Field("u32", "parts", "the parts of each row of a panel"),
)
_pack_size = BIN_PARAMS.packer("size")

render = make_renderer(Path(__file__).parents[1])

Launch = tuple[Launcher, bytes]  # with the parameters that follow the common ones


class Kernel:
    def __init__(self, device: Device, source: str, threads: int, shared_bytes: int) -> None:
        self.device, self.source, self.threads, self.shared_bytes = device, source, threads, shared_bytes
        self.is_built = self.is_checked = False
        self.launcher: Callable[[int, bool], Launcher] = lru_cache(_KEPT_LAUNCHERS)(self._launcher)

    def _launcher(self, blocks: int, dependent: bool) -> Launcher:
        """For at least so many blocks: their number is rounded up to four significant bits, so that grids are few."""
        unit = 1 << max(blocks.bit_length() - 4, 0)
        grid = min(max(-(-blocks // unit) * unit, 1), _MOST_BLOCKS), 1, 1
        return _launcher_of(self.device, self.source, LaunchConfig(grid, self.threads, self.shared_bytes, dependent))


class BinKernel(Kernel):
    def __init__(
        self, device: Device, served: Bin, number: int, fills: bool, precision: Precision, index: str, parts: int = 1
    ) -> None:
        self.served, self.fills = served, fills
        hardware, team_bytes = device.hardware, served.team_bytes(precision.itemsize, fills)
        self._teams, self._parts = served.threads // served.team, 1 if fills else parts
        source = source_of(served, fills, precision, index, hardware)
        super().__init__(device, source, served.threads, self._teams * team_bytes)
        self._own = BIN_PARAMS.pack(
            {"bin": number, "span": served.span, "entries": served.entries, "team_bytes": team_bytes, "parts": parts}
        )
        self._blind_blocks = (
            _BLIND_WAVES * hardware.multiprocessors * resident_blocks(served, fills, self.shared_bytes, hardware)
        )
        if served.accumulator == "panel":
            self._blind_blocks = _MOST_BLOCKS

    def launch_for(self, rows: int, dependent: bool) -> Launch:
        return self.launcher(-(-rows * self._parts // self._teams), dependent), _pack_size(rows) + self._own

    def blind_launch(self, most_rows: int, dependent: bool) -> Launch:
        """For as many rows as the survey has left in the tally."""
        blocks = min(-(-most_rows * self._parts // self._teams), self._blind_blocks)
        return self.launcher(blocks, dependent), _pack_size(0) + self._own


class Kernels:
    """The kernels of one plan for one type of value and of index.

    Each is compiled when it is first needed, and then checked on a small product unless they are `trusted`.
    """

    def __init__(
        self, device: Device, plan: SpgemmPlan, precision: Precision, index: np.dtype, trusted: bool = False
    ) -> None:
        self.device, self.plan, self.precision, self.index = device, plan, precision, index
        self._trusted = trusted
        self.overlap = device.hardware.arch >= 90
        self.mailboxes = _idle_mailboxes(device)
        self._ctype = ctype = "int" if index.itemsize == 4 else "i64"
        self.survey, self.regroup = _step(device, "survey", ctype), _step(device, "regroup", ctype)
        self.counting, self.filling = (
            [BinKernel(device, each, number, fills, precision, ctype, plan.parts) for number, each in enumerate(bins)]
            for bins, fills in ((plan.counting, False), (plan.filling, True))
        )
        self.blind = (self.counting if plan.panel else self.counting[-2::-1]) if plan.blind else []  # in launch order
        self.counting_limits, self.filling_limits = _limits_of(plan.counting), _limits_of(plan.filling)
        self.row_words = 4 + max(len(self.counting), len(self.filling))  # a `Row`, and a place in each list
        self.entry_bytes = index.itemsize + precision.itemsize

    def prepare(self, wanted: list[Kernel]) -> None:
        from gsparse.ops.spgemm.check import check_kernels  # which runs products with this module

        if not self._trusted:
            check_kernels(self, wanted)

    def stand_in_for(self, kernel: Kernel) -> BinKernel | None:
        """Gives a bin's rows to the kernel of the last bin, which serves any row. Returns None if it cannot."""
        for kernels in (self.counting, self.filling):
            if kernel in kernels and kernel.source != (last := kernels[-1]).source:
                number = kernels.index(kernel)
                kernels[number] = BinKernel(self.device, last.served, number, last.fills, self.precision, self._ctype)
                self.blind = [kernels[number] if each is kernel else each for each in self.blind]
                return kernels[number]
        return None

    def launches(self, of_bins: list[BinKernel], counts: list[int]) -> list[Launch]:
        """Of the bins that hold rows, the longest rows first, so that the short ones fill the gaps."""
        launches: list[Launch] = []
        for number in range(len(of_bins) - 1, -1, -1):
            if rows := counts[number]:
                if not of_bins[number].is_checked:
                    self.prepare(list(compress(of_bins, counts)))
                launches.append(of_bins[number].launch_for(rows, self.overlap and launches != []))
        return launches

    @cached_property
    def capacity(self) -> int:
        """All the device's memory, in bytes. What is free of it only an allocation can tell, since pools hold some."""
        if self.device.emulated:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with self.device.active():
            return self.device.xp.cuda.runtime.memGetInfo()[1]


@lru_cache(_KEPT_PLANS)
def kernels_of(device: Device, plan: SpgemmPlan, precision: Precision, index: np.dtype) -> Kernels:
    kernels = Kernels(device, plan, precision, index)
    kernels.prepare([kernels.survey, kernels.regroup, *kernels.blind])
    return kernels


def build(kernels: Iterable[Kernel]) -> None:
    """Compiles those that are new, side by side."""
    if new := [kernel for kernel in kernels if not kernel.is_built]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(new[0].device.build, {kernel.source for kernel in new}))
        for kernel in new:
            kernel.is_built = True


def resident_blocks(served: Bin, fills: bool, shared_bytes: int, hardware: Hardware) -> int:
    """On one multiprocessor, at the least."""
    by_threads = min(hardware.resident_threads, _resident_threads(served, fills)) // served.threads
    return max(min(by_threads, 32, hardware.shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES)), 1)


def _resident_threads(served: Bin, fills: bool) -> int:
    """These bound a thread's registers. Unbidden, ptxas would spill to reach 32 everywhere."""
    if served.accumulator == "merge":
        return {4: 1280, 8: 1024 - 256 * fills, 16: 512}.get(served.ways, 512)
    if served.lanes == 32 and served.has_values(fills):
        return 1280
    if fills and served.accumulator == "bitmap":
        return 1536
    return 1280 if fills and served.accumulator == "hash" and served.entries > 2 * served.team else 2048


@cache
def _idle_mailboxes(device: Device) -> list[Mailbox]:
    return []


@lru_cache(_KEPT_PLANS)
def _launcher_of(device: Device, source: str, shape: LaunchConfig) -> Launcher:
    return device.launcher(source, shape)


@cache
def _step(device: Device, step: str, index: str) -> Kernel:
    return Kernel(device, step_source(step, index), STEP_THREADS, _STEP_SHARED_BYTES)


def step_source(step: str, index: str) -> str:
    sizes = {"threads": STEP_THREADS, "shared_bytes": _STEP_SHARED_BYTES, "most_tiles": MOST_TILES}
    return render("spgemm/step.cu.j2", params=STEP_PARAMS, step=step, index=index, most_bins=MOST_BINS, **sizes)


def source_of(served: Bin, fills: bool, precision: Precision, index: str, hardware: Hardware) -> str:
    """Most limits are parameters, so that plans share their kernels."""
    sorts, has_values = fills and served.accumulator == "hash", served.has_values(fills)
    ways, entries = served.ways if served.accumulator == "merge" else ANY, served.entries if sorts else ANY
    return _rendered(
        bin=served._replace(ways=ways, products=ANY, entries=entries, span=ANY, spread=ANY),
        fills=fills,
        has_values=has_values,
        value=precision.ctype if has_values else "float",
        index=index,
        stage_bytes=served.stage_bytes(precision.itemsize if has_values else 0),
        resident_blocks=resident_blocks(
            served, fills, served.shared_bytes(precision.itemsize, True) if sorts else 0, hardware
        ),
    )


@cache
def _rendered(**context: object) -> str:
    return render("spgemm/bin.cu.j2", params=BIN_PARAMS, most_bins=MOST_BINS, **context)


def _limits_of(bins: tuple[Bin, ...]) -> bytes:
    """`Params::limits`."""
    limits = np.full((MOST_BINS, len(LIMITS)), 2**32 - 1, np.uint32)
    for number, each in enumerate(bins[:-1]):
        limits[number] = [getattr(each, name) for name in LIMITS]
    return STEP_PARAMS.pack({"limits": limits.tolist()})
