"""The cost model's terms for a boxes plan: rough times for each resource of the GPU, and the plan's traits."""

import bisect
import math
from typing import Any, NamedTuple

from gsparse.core.precision import Precision
from gsparse.core.protocol import Terms
from gsparse.matrices.features import GRAINS, WINDOWS
from gsparse.ops.spmm.base import Problem, Summary
from gsparse.ops.spmm.boxes import launch
from gsparse.ops.spmm.boxes.bundles import LOCALITY, LOCALITY_BY_LENGTH, LOCALITY_SIMILAR, POPULARITY, lengths_section
from gsparse.ops.spmm.boxes.encoding import index_type
from gsparse.ops.spmm.boxes.parts import WARP
from gsparse.ops.spmm.boxes.plan import BoxesPlan
from gsparse.ops.spmm.boxes.workload import Counts, count_work, workloads
from gsparse.runtime.device import Hardware

# ---- The locality of gathers from B

SECTOR, LINE = 32, 128  # These are in bytes.


class Recurrence(NamedTuple):
    """The share of distinct places in B among consecutive nonzeros, for each window size of WINDOWS."""

    shares: list[float]

    def share(self, window: float) -> float:
        return _interpolate(window, (1, *WINDOWS), [1, *self.shares])

    def misses(self, nonzeros: float, places: float) -> float:
        """Return the miss rate of a cache that holds so many places, with compulsory and capacity misses."""
        footprints = [share * window for share, window in zip(self.shares, WINDOWS, strict=True)]
        full = min(max(bisect.bisect(footprints, places), 1), len(WINDOWS) - 1)
        new = (footprints[full] - footprints[full - 1]) / (WINDOWS[full] - WINDOWS[full - 1])
        if footprints[-1] <= places:
            new *= footprints[-1] / places
        return min(max(self.share(nonzeros) * min(WINDOWS[-1] / nonzeros, 1), new), 1)


class Locality(NamedTuple):
    """The rates at which a plan's gathers return to the same sectors and lines of B."""

    near: Recurrence  # This counts sectors among consecutive nonzeros,
    anywhere: Recurrence  # and this among nonzeros from all over the matrix.
    lines_along: float  # The share of distinct lines in a warp's gather, if it runs along a row.
    lines_across: float


def estimate_locality(summary: Summary, similar: bool, reordered: float, pitch: int) -> Locality:
    """Estimate the locality of a plan's gathers from the pattern's summary.

    `reordered` is how far bands and sorting go toward a full sort by length. `pitch` is the bytes of a row of B.
    """
    own = summary[LOCALITY_SIMILAR if similar else LOCALITY]
    by_length: dict[str, Any] = summary[LOCALITY_BY_LENGTH] if reordered else own

    def share(own: list[float], by_length: list[float], nbytes: int) -> float:
        first, second = (_interpolate(nbytes / pitch, GRAINS, shares) for shares in (own, by_length))
        return first * (second / first) ** reordered

    return Locality(
        Recurrence([share(*pair, SECTOR) for pair in zip(own["along"], by_length["along"], strict=True)]),
        Recurrence([_interpolate(SECTOR / pitch, GRAINS, shares) for shares in summary[POPULARITY]["along"]]),
        share(own["along"][0], by_length["along"][0], LINE),
        share(own["across"], by_length["across"], LINE),
    )


def _interpolate(x: float, xs: tuple[int, ...], ys: list[float]) -> float:
    """Interpolate on logarithmic axes, and stay level beyond the ends."""
    after = bisect.bisect(xs, x)
    if after == 0:
        return ys[0]
    if after == len(xs):
        return ys[-1]
    return ys[after - 1] * (ys[after] / ys[after - 1]) ** math.log(x / xs[after - 1], xs[after] / xs[after - 1])


# ---- The terms

SCHEDULERS, MAX_BLOCKS = 4, 32  # A multiprocessor has so many schedulers, and holds so many blocks.
# Rough clocks. The model scales the costs that they enter, so only their proportions within one cost matter.
LAUNCH, BLOCK_START = 2400, 130
L2_BYTES_PER_CLOCK = 28  # This is for each multiprocessor.
BUSY_PRODUCTS = 2**13  # So much work for each multiprocessor is worth spreading over the whole GPU.
UNEVEN = 0.5


class Occupancy(NamedTuple):
    """The number and the balance of a launch's blocks on each multiprocessor."""

    panels: int
    registers: int
    shared_bytes: int  # The shared memory of a block.
    resident: int  # The blocks that a multiprocessor holds at once.
    blocks: float  # The blocks for each multiprocessor, in all panels.
    unevenness: float  # The busiest multiprocessor's work, over the mean.


class Traffic(NamedTuple):
    """The bytes and lines that pass each level of memory. They are for one panel of B, but `memory` is for all."""

    l1: float
    lines: float
    l2: float
    memory: float
    l1_misses: float  # The share of the gathers that miss L1.
    block_misses: float  # The same, if blocks did not help each other.
    footprint: float  # The size of A, B and C, as a share of L2.
    spilled: float  # The share of that footprint that comes from memory at each call.


def terms(summary: Summary, plan: BoxesPlan, problem: Problem, precision: Precision, hardware: Hardware) -> Terms:
    size, lengths = summary["size"], summary[lengths_section(plan.bundle, plan.similar)]
    index_bytes = index_type(plan, size["cols"]).itemsize
    parts = [count_work(plan, part, work, precision, index_bytes) for part, work in workloads(plan, lengths)]
    *sums, longest, fix_up = zip(*(parts if size["nnz"] else [Counts()]), strict=True)
    counts = Counts._make([*map(sum, sums), max(longest), max(fix_up)])
    occupancy = _occupancy(plan, counts, problem, precision, hardware)
    traffic = _traffic(summary, plan, counts, occupancy, problem, precision, hardware)

    waves = occupancy.blocks / max(occupancy.resident, 1)
    # The busiest multiprocessor does this share of one panel's work.
    busiest = occupancy.panels * occupancy.unevenness / hardware.multiprocessors
    block_clocks, per_gather = counts.block_clocks / counts.blocks, 1 / counts.gathers
    overheads = {"launch": LAUNCH, "first wave": block_clocks, "fix-up": counts.fix_up_clocks}
    limits = {
        "longest box": counts.longest_clocks,
        "latency": waves * block_clocks,
        "instructions": busiest * counts.instructions / SCHEDULERS,
        "block starts": occupancy.blocks * BLOCK_START,
        "L1 bytes": busiest * traffic.l1 / LINE,
        "L1 lines": busiest * traffic.lines,
        "L2": busiest * traffic.l2 / L2_BYTES_PER_CLOCK,
        "partial sums": busiest * counts.pieces * plan.lanes,
        "memory": traffic.memory / hardware.memory_bandwidth * hardware.clock_mhz,
    }
    logarithms = {
        "columns": problem.columns,
        "bytes of an element": precision.itemsize,
        "bytes of a load of B": plan.lanes * plan.vector * precision.itemsize,
        "panels": occupancy.panels,
        "vectors": plan.vectors,
        "block size": plan.block_size,
        "bundle": plan.bundle,
        "reuse in bundles": max(size["nnz"], 1) * per_gather,
        "parts": max(len(parts), 1),
        "padding": counts.slots * per_gather,
        "steps": 1 + counts.steps / counts.warps,
        "imbalance of blocks": 1 + counts.longest_clocks / block_clocks,
        "imbalance of multiprocessors": occupancy.unevenness,
        "waves": waves,
        "blocks per multiprocessor": occupancy.blocks,
        "registers": occupancy.registers,
        "resident warps": max(occupancy.resident, 1) * plan.block_size / WARP,
        "bytes per nonzero": counts.nbytes / max(size["nnz"], 1),
        "footprint in L2": traffic.footprint,
    }
    traits = {f"log {name}": math.log2(value) for name, value in logarithms.items()} | {
        "log load": counts.log_load * per_gather,
        "log team": counts.log_team * per_gather,
        "misses of L1": traffic.l1_misses,
        "misses within a block": traffic.block_misses,
        "sorted": counts.sorted * per_gather,
        "multirow": counts.multirow * per_gather,
        "joined": counts.joined * per_gather,
        "nested": counts.nested * per_gather,
        "even": counts.even * per_gather,
        "one column": problem.columns == 1,
        "splits rows": counts.pieces > 0,
        "similar": plan.similar,
        "interleaved": plan.interleave,
        "relative": plan.relative,
        "arithmetic": plan.arithmetic,
        "atomic": plan.atomic,
        "A streamed": plan.stream_a,
        "C streamed": plan.stream_c,
        "A streamed past L2": plan.stream_a * traffic.spilled,
        "C streamed past L2": plan.stream_c * traffic.spilled,
    }

    def in_microseconds(costs: dict[str, float]) -> dict[str, float]:
        return {name: clocks / hardware.clock_mhz for name, clocks in costs.items()}

    unfit = _unfit(occupancy, size["nnz"] * problem.columns / hardware.multiprocessors)
    return Terms(in_microseconds(overheads), in_microseconds(limits), traits, unfit)


def _unfit(occupancy: Occupancy, products_per_multiprocessor: float) -> str | None:
    if occupancy.resident == 0:
        return "a block needs more registers, threads or shared memory than a multiprocessor has"
    if occupancy.blocks < 1 / 8 and products_per_multiprocessor > BUSY_PRODUCTS:
        return "it leaves most multiprocessors idle"
    return None


def _occupancy(
    plan: BoxesPlan, counts: Counts, problem: Problem, precision: Precision, hardware: Hardware
) -> Occupancy:
    panels = -(-problem.columns // plan.panel)
    registers, shared = launch.registers(plan, precision), launch.shared_bytes(plan, precision)
    threads = min(hardware.registers // registers, hardware.resident_threads)
    resident = min(threads // plan.block_size, hardware.blocks_that_fit(shared), MAX_BLOCKS)
    blocks = counts.blocks * panels / hardware.multiprocessors
    # Equal blocks leave some multiprocessors one short. Unequal ones count by the block that a typical gather is in.
    heavy = counts.block_squares / counts.gathers**2 * hardware.multiprocessors / panels
    unevenness = max(math.ceil(blocks) / blocks, heavy, 1 + UNEVEN * (heavy - 1 / blocks))
    return Occupancy(panels, registers, shared, resident, blocks, unevenness)


def _traffic(
    summary: Summary,
    plan: BoxesPlan,
    counts: Counts,
    occupancy: Occupancy,
    problem: Problem,
    precision: Precision,
    hardware: Hardware,
) -> Traffic:
    size, gathers, row_major = summary["size"], counts.gathers, problem.layout == "row"
    nnz, columns = max(size["nnz"], 1), min(plan.panel, problem.columns)
    panel_bytes, row_bytes = columns * precision.itemsize, problem.columns * precision.itemsize
    fetched = max(panel_bytes, SECTOR) if row_major else SECTOR * columns  # One gather fetches so many bytes.
    reuse, reordered = nnz / gathers, _reordered(summary[lengths_section(plan.bundle, plan.similar)], counts)
    locality = estimate_locality(summary, plan.similar, reordered, row_bytes if row_major else precision.itemsize)

    # A warp's threads gather along a row as far as they are one team, and across rows otherwise.
    log_threads = math.log2(WARP // plan.lanes)
    along = min(counts.log_team / gathers / log_threads, 1) if log_threads else 1
    distinct = min(locality.lines_along**along * locality.lines_across ** (1 - along) * reuse**0.5, 1)
    lines = gathers * distinct ** (log_threads / math.log2(WARP)) * max(fetched / LINE, 1)

    block_misses = min(locality.near.share(nnz / counts.blocks) * reuse, 1)
    l1_bytes = hardware.shared_bytes - min(occupancy.resident, occupancy.blocks + 1) * occupancy.shared_bytes
    gathers_per_cache = gathers * block_misses / min(hardware.multiprocessors, counts.blocks)
    l1_misses = block_misses * locality.anywhere.misses(max(gathers_per_cache, 1), max(l1_bytes, 2**14) / 2 / fetched)
    written = size["rows"] * max(panel_bytes, SECTOR / 2 * max(reordered, plan.similar))
    partial_bytes = counts.pieces * plan.lanes * launch.accumulator_bytes_per_lane(plan, precision)

    b_bytes, c_bytes = size["cols"] * row_bytes, size["rows"] * row_bytes
    footprint = (counts.nbytes + b_bytes + c_bytes) / hardware.l2_bytes
    spilled = min(max((footprint - 0.45) / 0.75, 0), 1)
    from_b = max(b_bytes, nnz * locality.near.misses(nnz, hardware.l2_bytes / 3 / fetched) * fetched * occupancy.panels)
    from_a = max(spilled, problem.cold) * counts.nbytes * (1 + spilled * (occupancy.panels - 1))
    return Traffic(
        l1=gathers * panel_bytes + counts.nbytes + counts.shuffles * LINE,
        lines=lines + counts.loose_lines,
        l2=counts.nbytes + gathers * l1_misses * fetched + written + 2 * partial_bytes,
        memory=from_a + spilled * (from_b + c_bytes),
        l1_misses=l1_misses,
        block_misses=block_misses,
        footprint=footprint,
        spilled=spilled,
    )


def _reordered(lengths: dict, counts: Counts) -> float:
    """Return 0 if rows stay in their order, and up to 1 if they are sorted into a class for each length."""
    by_length = sum((nonzeros / counts.gathers) ** 2 for nonzeros in lengths["nonzeros"])
    if not 0 < by_length < 0.999:
        return 0.0
    return min(max(math.log(counts.class_squares / counts.gathers**2) / math.log(by_length), 0), 1)
