"""What the cost model knows of a boxes plan: rough times for each resource of the GPU, and the plan's traits."""

import math
from typing import NamedTuple

from gsparse.kernels.boxes import launch
from gsparse.kernels.boxes.encoding import index_type
from gsparse.kernels.boxes.features import lengths_section
from gsparse.kernels.boxes.parts import WARP, Part
from gsparse.kernels.boxes.plan import BoxesPlan
from gsparse.kernels.boxes.traffic import LINE, SECTOR, locality_of
from gsparse.kernels.boxes.workload import Workload, workloads
from gsparse.kernels.family import Problem, Summary, Terms
from gsparse.precision import Precision
from gsparse.runtime.device import RESERVED_SHARED_BYTES, Hardware

SCHEDULERS, MOST_BLOCKS = 4, 32  # of a multiprocessor
# Rough clocks. The model scales the costs that they enter, so only their proportions within one cost matter.
LAUNCH, LATENCY, BARRIER, BLOCK_START = 2400, 300, 60, 130
L2_BYTES_PER_CLOCK = 28  # for each multiprocessor
BUSY_PRODUCTS = 2**13  # for each multiprocessor: so much work is worth spreading over the whole GPU
UNEVEN = 0.5


class Counts(NamedTuple):
    """What parts add up to, for one panel of B."""

    gathers: float = 1
    slots: float = 1  # for gathers and padding
    blocks: float = 1
    warps: float = 1
    steps: float = 0  # of all warps
    pieces: float = 0
    nbytes: float = 1  # of A
    instructions: float = 0
    shuffles: float = 0
    loose_lines: float = 0  # accesses to A and C that do not coalesce
    block_clocks: float = 1  # for which all blocks hold their places, if they wait only for their own loads
    block_squares: float = 0
    class_squares: float = 0
    # These count once for each gather.
    log_load: float = 0
    log_team: float = 0
    sorted: float = 0
    multirow: float = 0
    joined: float = 0
    nested: float = 0
    even: float = 0
    # Of these, the largest counts.
    longest_clocks: float = 0
    fix_up_clocks: float = 0


class Occupancy(NamedTuple):
    panels: int
    registers: int
    shared_bytes: int  # of a block
    resident: int  # blocks in a multiprocessor
    blocks: float  # for each multiprocessor, in all panels
    unevenness: float  # the busiest multiprocessor's work, over the mean


class Traffic(NamedTuple):
    """In bytes and lines for one panel of B, but `memory` for all."""

    l1: float
    lines: float
    l2: float
    memory: float
    l1_misses: float  # as a share of the gathers
    block_misses: float  # likewise, if blocks did not help each other
    footprint: float  # of A, B and C, as a share of L2
    spilt: float  # how much of that comes from memory at each call


def terms(summary: Summary, plan: BoxesPlan, problem: Problem, precision: Precision, hardware: Hardware) -> Terms:
    size, lengths = summary["size"], summary[lengths_section(plan.bundle, plan.similar)]
    index_bytes = index_type(plan, size["cols"]).itemsize
    parts = [_counts(plan, part, work, precision, index_bytes) for part, work in workloads(plan, lengths)]
    *sums, longest, fix_up = zip(*(parts if size["nnz"] else [Counts()]), strict=True)
    counts = Counts._make([*map(sum, sums), max(longest), max(fix_up)])
    occupancy = _occupancy(plan, counts, problem, precision, hardware)
    traffic = _traffic(summary, plan, counts, occupancy, problem, precision, hardware)

    waves = occupancy.blocks / max(occupancy.resident, 1)
    busiest = occupancy.panels * occupancy.unevenness / hardware.multiprocessors  # its share of one panel's work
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
        "A streamed past L2": plan.stream_a * traffic.spilt,
        "C streamed past L2": plan.stream_c * traffic.spilt,
    }

    def in_microseconds(costs: dict[str, float]) -> dict[str, float]:
        return {name: clocks / hardware.clock_mhz for name, clocks in costs.items()}

    misfit = _misfit(occupancy, size["nnz"] * problem.columns / hardware.multiprocessors)
    return Terms(in_microseconds(overheads), in_microseconds(limits), traits, misfit)


def _misfit(occupancy: Occupancy, products_per_multiprocessor: float) -> str | None:
    if occupancy.resident == 0:
        return "a block needs more registers, threads or shared memory than a multiprocessor has"
    if occupancy.blocks < 1 / 8 and products_per_multiprocessor > BUSY_PRODUCTS:
        return "it leaves most multiprocessors idle"
    return None


def _counts(plan: BoxesPlan, part: Part, work: Workload, precision: Precision, index_bytes: int) -> Counts:
    scheme, threads = part.scheme(plan.geometry), WARP // plan.lanes
    warps, sums = work.passes * plan.block_size / WARP, plan.bundle * plan.vectors * plan.vector
    steps, gathers = warps * work.steps, work.nonzeros
    slots = steps * threads * part.load
    stored = slots if plan.interleave else gathers + work.boxes * scheme.team * (part.load - 1) / 2

    # A warp's instructions: in each step, at its two ends, and where a row ends within a box.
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
    return Counts(
        gathers=gathers,
        slots=slots,
        blocks=work.blocks,
        warps=warps,
        steps=steps,
        pieces=work.pieces,
        nbytes=stored * (index_bytes + plan.bundle * precision.itemsize) + work.boxes * (2 if plan.arithmetic else 4),
        instructions=steps * step + warps * ends + marks,
        shuffles=warps * rounds * sums * precision.accumulator.itemsize / 4,
        loose_lines=(not plan.interleave) * 2 * steps * threads + scheme.multirow * work.rows,
        block_clocks=work.passes * (fixed + work.block_steps * per_step),
        block_squares=work.block_squares,
        class_squares=work.class_squares,
        log_load=gathers * math.log2(part.load),
        log_team=gathers * math.log2(scheme.team),
        sorted=gathers * part.sort,
        multirow=gathers * scheme.multirow,
        joined=gathers * (scheme.join != "thread"),
        nested=gathers * (len(part.cuts) > 1),
        even=gathers * work.even,
        longest_clocks=fixed + work.most_steps * per_step,
        fix_up_clocks=(work.pieces > 0) * (3 + additions) * LATENCY,
    )


def _occupancy(
    plan: BoxesPlan, counts: Counts, problem: Problem, precision: Precision, hardware: Hardware
) -> Occupancy:
    panels = -(-problem.columns // plan.panel)
    registers, shared = launch.registers(plan, precision), launch.shared_bytes(plan, precision)
    threads = min(hardware.registers // registers, hardware.resident_threads)
    by_memory = (hardware.shared_bytes + RESERVED_SHARED_BYTES) // (shared + RESERVED_SHARED_BYTES)
    blocks = counts.blocks * panels / hardware.multiprocessors
    # Equal blocks leave some multiprocessors one short. Unequal ones count by the block that a typical gather is in.
    heavy = counts.block_squares / counts.gathers**2 * hardware.multiprocessors / panels
    unevenness = max(math.ceil(blocks) / blocks, heavy, 1 + UNEVEN * (heavy - 1 / blocks))
    return Occupancy(
        panels, registers, shared, min(threads // plan.block_size, by_memory, MOST_BLOCKS), blocks, unevenness
    )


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
    fetched = max(panel_bytes, SECTOR) if row_major else SECTOR * columns  # for one gather
    reuse, reordered = nnz / gathers, _reordered(summary[lengths_section(plan.bundle, plan.similar)], counts)
    locality = locality_of(summary, plan.similar, reordered, row_bytes if row_major else precision.itemsize)

    # A warp's threads gather along a row as far as they are one team, and across rows otherwise.
    log_threads = math.log2(WARP // plan.lanes)
    along = min(counts.log_team / gathers / log_threads, 1) if log_threads else 1
    distinct = min(locality.lines_along**along * locality.lines_across ** (1 - along) * reuse**0.5, 1)
    lines = gathers * distinct ** (log_threads / math.log2(WARP)) * max(fetched / LINE, 1)

    block_misses = min(locality.near.share(nnz / counts.blocks) * reuse, 1)
    l1_bytes = hardware.shared_bytes - min(occupancy.resident, occupancy.blocks + 1) * occupancy.shared_bytes
    met = gathers * block_misses / min(hardware.multiprocessors, counts.blocks)
    l1_misses = block_misses * locality.anywhere.misses(max(met, 1), max(l1_bytes, 2**14) / 2 / fetched)
    written = size["rows"] * max(panel_bytes, SECTOR / 2 * max(reordered, plan.similar))
    partial_bytes = counts.pieces * plan.lanes * launch.sums_bytes(plan, precision)

    b_bytes, c_bytes = size["cols"] * row_bytes, size["rows"] * row_bytes
    footprint = (counts.nbytes + b_bytes + c_bytes) / hardware.l2_bytes
    spilt = min(max((footprint - 0.45) / 0.75, 0), 1)
    from_b = max(b_bytes, nnz * locality.near.misses(nnz, hardware.l2_bytes / 3 / fetched) * fetched * occupancy.panels)
    from_a = max(spilt, problem.cold) * counts.nbytes * (1 + spilt * (occupancy.panels - 1))
    return Traffic(
        l1=gathers * panel_bytes + counts.nbytes + counts.shuffles * LINE,
        lines=lines + counts.loose_lines,
        l2=counts.nbytes + gathers * l1_misses * fetched + written + 2 * partial_bytes,
        memory=from_a + spilt * (from_b + c_bytes),
        l1_misses=l1_misses,
        block_misses=block_misses,
        footprint=footprint,
        spilt=spilt,
    )


def _reordered(lengths: dict, counts: Counts) -> float:
    """From 0 if rows stay in their order, to 1 if they are dealt into as many classes as they have lengths."""
    by_length = sum((nonzeros / counts.gathers) ** 2 for nonzeros in lengths["nonzeros"])
    if not 0 < by_length < 0.999:
        return 0.0
    return min(max(math.log(counts.class_squares / counts.gathers**2) / math.log(by_length), 0), 1)
