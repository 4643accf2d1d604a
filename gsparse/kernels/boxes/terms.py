"""What the cost model knows of a boxes plan: rough times for each resource of the GPU, and the plan's traits."""

import bisect
import math
from collections import defaultdict
from typing import Any, NamedTuple

from gsparse.kernels.boxes import launch
from gsparse.kernels.boxes.encoding import index_type
from gsparse.kernels.boxes.features import LOCALITY, LOCALITY_BY_LENGTH, LOCALITY_SIMILAR, POPULARITY, lengths_section
from gsparse.kernels.boxes.parts import WARP, Part
from gsparse.kernels.boxes.plan import BoxesPlan
from gsparse.kernels.boxes.workload import Workload, workloads
from gsparse.kernels.family import Problem, Summary, Terms
from gsparse.matrices.features import GRAINS, WINDOWS
from gsparse.precision import Precision
from gsparse.runtime.device import RESERVED_SHARED_BYTES, Hardware

SECTOR, LINE = 32, 128  # bytes
SCHEDULERS, MOST_BLOCKS = 4, 32  # of a multiprocessor
# Rough clocks. The model scales the costs that they enter, so only their proportions within one cost matter.
LAUNCH, LATENCY, BARRIER, BLOCK_START = 2400, 300, 60, 130
L2_BYTES_PER_CLOCK = 28  # for each multiprocessor
BUSY_PRODUCTS = 2**13  # for each multiprocessor: so much work is worth spreading over the whole GPU


class Recurrence(NamedTuple):
    """The share of distinct places in B among the nonzeros of each of WINDOWS."""

    shares: list[float]

    @classmethod
    def of(cls, along: list[list[float]], columns: float) -> "Recurrence":
        """If a place covers so many neighbouring columns of A."""
        return cls([_at_grain(shares, columns) for shares in along])

    def share(self, window: float) -> float:
        return _between(window, (1, *WINDOWS), [1, *self.shares])

    def misses(self, nonzeros: float, places: float) -> float:
        """The share that a cache of so many places misses: each place once, or as many as are new once it is full."""
        footprints = [share * window for share, window in zip(self.shares, WINDOWS, strict=True)]
        full = min(max(bisect.bisect(footprints, places), 1), len(WINDOWS) - 1)
        new = (footprints[full] - footprints[full - 1]) / (WINDOWS[full] - WINDOWS[full - 1])
        if footprints[-1] <= places:
            new *= footprints[-1] / places
        return min(max(self.share(nonzeros) * min(WINDOWS[-1] / nonzeros, 1), new), 1)


def terms(summary: Summary, plan: BoxesPlan, problem: Problem, precision: Precision, hardware: Hardware) -> Terms:
    size, itemsize, multiprocessors = summary["size"], precision.itemsize, hardware.multiprocessors
    rows, cols, nnz = size["rows"], size["cols"], max(size["nnz"], 1)
    parts = list(workloads(plan, summary[lengths_section(plan.bundle, plan.similar)]))
    total: dict[str, float] = defaultdict(float)
    serial = fix_up = 0.0
    for part, work in parts:
        counts = _counts(plan, part, work, precision, index_type(plan, cols).itemsize)
        serial, fix_up = max(serial, counts.pop("serial")), max(fix_up, counts.pop("fix-up"))
        for name, count in counts.items():
            total[name] += count
    gathers, slots = max(total["gathers"], 1), max(total["slots"], 1)

    # The launch.
    panels, registers = -(-problem.columns // plan.panel), launch.registers(plan, precision)
    shared = launch.shared_bytes(plan, precision)
    threads = min(hardware.registers // registers, hardware.resident_threads)
    by_memory = (hardware.shared_bytes + RESERVED_SHARED_BYTES) // (shared + RESERVED_SHARED_BYTES)
    resident = min(threads // plan.block_size, by_memory, MOST_BLOCKS)
    blocks, at_once = max(total["blocks"], 1) * panels, max(resident, 1) * multiprocessors
    launched = blocks
    busiest = panels * math.ceil(blocks / multiprocessors) / blocks  # its share of the work for one panel

    # The way of B through the caches.
    row_major = problem.layout == "row"
    pitch = itemsize * (problem.columns if row_major else 1)
    panel_bytes = min(plan.panel, problem.columns) * itemsize
    fetched = max(panel_bytes, SECTOR) if row_major else SECTOR * panel_bytes / itemsize  # for one gather
    sorted_share = total["sorted"] / gathers
    order = LOCALITY_BY_LENGTH if sorted_share > 0.5 else LOCALITY_SIMILAR if plan.similar else LOCALITY
    locality, reuse = summary[order], nnz / gathers
    near = Recurrence.of(locality["along"], SECTOR / pitch)
    anywhere = Recurrence.of(summary[POPULARITY]["along"], SECTOR / pitch)
    in_block = min(near.share(nnz / max(total["blocks"], 1)) * reuse, 1)
    l1_bytes = max(hardware.shared_bytes - min(resident, launched / multiprocessors + 1) * shared, 2**14)
    l1_misses = in_block * anywhere.misses(max(gathers * in_block * busiest / panels, 1), l1_bytes / 2 / fetched)
    l2_misses = near.misses(nnz, hardware.l2_bytes / 3 / fetched)
    lines = _lines_per_gather(plan, locality, total["team"] / gathers, LINE / pitch, reuse) * max(fetched / LINE, 1)
    staging = 0

    b_bytes, c_bytes = cols * problem.columns * itemsize, rows * problem.columns * itemsize
    a_bytes, partial_bytes = total["bytes"], total["pieces"] * plan.lanes * launch.sums_bytes(plan, precision)
    scattered = (plan.similar or sorted_share > 0.5 or len(parts) > 1) and panel_bytes < SECTOR
    written = rows * (SECTOR / 2 if scattered else panel_bytes)
    through_l2 = a_bytes + gathers * l1_misses * fetched + written + 2 * partial_bytes
    footprint = (a_bytes + b_bytes + c_bytes) / hardware.l2_bytes
    spilt = min(max((footprint - 0.45) / 0.75, 0), 1)
    from_b = max(b_bytes, nnz * l2_misses * fetched * panels)
    from_memory = max(spilt, problem.cold) * a_bytes * (1 + spilt * (panels - 1)) + spilt * (from_b + c_bytes)

    overheads = {
        "launch": LAUNCH,
        "first wave": total["block clocks"] / max(total["blocks"], 1),
        "fix-up": fix_up,
        "staging": staging / L2_BYTES_PER_CLOCK,
    }
    limits = {
        "longest box": serial,
        "latency": total["block clocks"] * panels / at_once,
        "instructions": total["instructions"] * busiest / SCHEDULERS,
        "block starts": launched * BLOCK_START / multiprocessors,
        "L1 bytes": (gathers * panel_bytes + a_bytes + total["shuffled"]) * busiest / LINE,
        "L1 lines": (gathers * lines + total["loose lines"]) * busiest,
        "L2": through_l2 * busiest / L2_BYTES_PER_CLOCK,
        "partial sums": total["pieces"] * plan.lanes * busiest,
        "memory": from_memory * hardware.clock_mhz / hardware.memory_bandwidth,
    }
    log = math.log2
    traits = {
        "one column": problem.columns == 1,
        "log columns": log(problem.columns),
        "log bytes of an element": log(itemsize),
        "log bytes of a panel": log(panel_bytes),
        "log panels": log(panels),
        "log vectors": log(plan.vectors),
        "log block size": log(plan.block_size),
        "log bundle": log(plan.bundle),
        "log reuse in bundles": log(reuse),
        "log load": total["load"] / gathers,
        "log team": total["team"] / gathers,
        "log parts": log(max(len(parts), 1)),
        "log padding": log(slots / gathers),
        "log steps": log(1 + total["steps"] / max(total["warps"], 1)),
        "log imbalance": log(1 + serial * max(total["blocks"], 1) / max(total["block clocks"], 1)),
        "log waves": log(blocks / at_once),
        "log blocks per multiprocessor": log(blocks / multiprocessors),
        "log registers": log(registers),
        "log resident warps": log(max(resident, 1) * plan.block_size / WARP),
        "log bytes per nonzero": log(max(a_bytes, 1) / nnz),
        "log footprint in L2": log(max(footprint, 1e-6)),
        "misses of L1": l1_misses,
        "misses within a block": in_block,
        "sorted": sorted_share,
        "multirow": total["multirow"] / gathers,
        "joined": total["joined"] / gathers,
        "nested": total["nested"] / gathers,
        "even": total["even"] / gathers,
        "splits rows": total["pieces"] > 0,
        "similar": plan.similar,
        "interleaved": plan.interleave,
        "relative": plan.relative,
        "arithmetic": plan.arithmetic,
        "atomic": plan.atomic,
        "A streamed": plan.stream_a,
        "C streamed": plan.stream_c,
        "A streamed past L2": plan.stream_a * spilt,
        "C streamed past L2": plan.stream_c * spilt,
    }
    misfit = None
    if resident == 0:
        misfit = "a block needs more registers, threads or shared memory than a multiprocessor has"
    elif 8 * blocks < multiprocessors and nnz * problem.columns > BUSY_PRODUCTS * multiprocessors:
        misfit = "it leaves most multiprocessors idle"
    overheads, limits = (
        {name: clocks / hardware.clock_mhz for name, clocks in kind.items()} for kind in (overheads, limits)
    )
    return Terms(overheads, limits, traits, misfit)


def _counts(plan: BoxesPlan, part: Part, work: Workload, precision: Precision, index_bytes: int) -> dict[str, float]:
    """What one part adds for one panel. Its traits count once for each of its gathers."""
    scheme, threads = part.scheme(plan.geometry), WARP // plan.lanes
    warps, sums = work.passes * plan.block_size / WARP, plan.bundle * plan.vectors * plan.vector
    steps = warps * work.steps
    slots = steps * threads * part.load
    stored = slots if plan.interleave else work.nonzeros + work.boxes * scheme.team * (part.load - 1) / 2

    # A warp's instructions.
    widened = (plan.vectors * plan.vector + plan.bundle) * (precision.itemsize == 2)
    step = 6 + part.load * (3 + plan.vectors + sums + widened + plan.bundle * (plan.bundle > 1) + 2 * scheme.multirow)
    rounds = math.log2(min(scheme.team, threads) if scheme.join == "thread" else 2 * threads)
    barriers = scheme.team > threads or scheme.join == "block"
    writing = 10 + sums + 6 * plan.bundle
    ends = 50 + 12 * plan.arithmetic + 2 * rounds * sums + barriers * (10 + 2 * sums) + writing
    marks = min(work.rows, steps * part.load) * writing * scheme.multirow

    # The clocks of a warp that waits for each load in turn.
    waits = 1 + (not work.even) + scheme.multirow + (len(part.cuts) > 1) + (plan.similar and plan.bundle > 1)
    fixed = waits * LATENCY + barriers * BARRIER + 2 * ends + 20 * rounds
    per_step = LATENCY + 2 * (step + marks / max(steps, 1))
    adders = scheme.team if scheme.team * plan.lanes == plan.block_size else 1
    additions = work.most_pieces / 16 if plan.atomic else math.ceil(work.most_pieces / adders / (4 if sums <= 8 else 1))
    traits = {
        "gathers": 1,
        "load": math.log2(part.load),
        "team": math.log2(scheme.team),
        "sorted": part.sort,
        "multirow": scheme.multirow,
        "joined": scheme.join != "thread",
        "nested": len(part.cuts) > 1,
        "even": work.even,
    }
    return {name: trait * work.nonzeros for name, trait in traits.items()} | {
        "blocks": work.blocks,
        "warps": warps,
        "steps": steps,
        "slots": slots,
        "pieces": work.pieces,
        "bytes": stored * (index_bytes + plan.bundle * precision.itemsize) + work.boxes * (2 if plan.arithmetic else 4),
        "instructions": steps * step + warps * ends + marks,
        "shuffled": warps * rounds * sums * LINE * precision.accumulator.itemsize / 4,
        "loose lines": (not plan.interleave) * 2 * steps * threads + scheme.multirow * work.rows,
        "block clocks": work.passes * (fixed + work.block_steps * per_step),
        "serial": fixed + work.most_steps * per_step,
        "fix-up": (work.pieces > 0) * (3 + additions) * LATENCY,
    }


def _lines_per_gather(
    plan: BoxesPlan, locality: dict[str, Any], log_team: float, columns: float, reuse: float
) -> float:
    """A warp's threads gather along a row as far as they are one team, and across rows otherwise."""
    log_threads = math.log2(WARP // plan.lanes)
    along = min(log_team / log_threads, 1) if log_threads else 1
    share = _at_grain(locality["along"][0], columns) ** along * _at_grain(locality["across"], columns) ** (1 - along)
    return min(share * reuse**0.5, 1) ** (log_threads / math.log2(WARP))


def _at_grain(shares: list[float], columns: float) -> float:
    return _between(columns, GRAINS, shares)


def _between(x: float, xs: tuple[int, ...], ys: list[float]) -> float:
    """Interpolates on logarithmic axes, and stays level beyond the ends."""
    after = bisect.bisect(xs, x)
    if after in (0, len(xs)):
        return ys[-bool(after)]
    return ys[after - 1] * (ys[after] / ys[after - 1]) ** math.log(x / xs[after - 1], xs[after] / xs[after - 1])
