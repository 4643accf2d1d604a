"""Estimates a part's work, instructions and bytes from a histogram of row lengths, without encoding it."""

import bisect
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gsparse.core.precision import Precision
from gsparse.ops.spmm.boxes.parts import WARP, Cut, Geometry, Part
from gsparse.ops.spmm.boxes.plan import BoxesPlan

Distribution = list[tuple[float, float]]  # It holds values in rising order, each with its weight.


class Bin(NamedTuple):
    """One bin of a histogram of row lengths."""

    longest: int
    rows: float
    mean: float


class Workload(NamedTuple):
    """A part's work for one panel of B. In a step, each of a warp's threads takes one load of nonzeros."""

    rows: float
    nonzeros: float
    boxes: float
    blocks: float
    passes: float  # The passes of all blocks together.
    steps: float  # The steps of the mean warp in a pass, with padding.
    block_steps: float  # The steps of the slowest warp in the mean pass.
    max_steps: float  # The steps of the slowest warp of all, in all its passes.
    even: bool  # All warps take the same steps, so they need no offsets.
    pieces: float  # The partial sums that go through memory.
    max_pieces: float  # The most pieces of any one row.
    block_squares: float  # The sum of the squares of the blocks' nonzeros.
    class_squares: float  # The same for the classes of rows that keep their order. An unsorted part is one class.


def workloads(plan: BoxesPlan, lengths: dict[str, Any]) -> Iterator[tuple[Part, Workload]]:
    """Yield each part that gets rows, with its workload. A range of rows is taken to hold its share of every length."""
    histogram = zip(lengths["longest"], lengths["rows"], lengths["nonzeros"], strict=True)
    left = [Bin(longest, rows, nonzeros / rows) for longest, rows, nonzeros in histogram]
    count, geometry, disorder = sum(lengths["rows"]), plan.geometry, tuple(lengths["disorder"])
    for part in plan.parts:
        taken = len(left) if part.longest is None else bisect.bisect([each.mean for each in left], part.longest)
        own, left = left[:taken], left[taken:]
        if part.until is not None and (share := part.until / plan.bundle / max(count, 1)) < 1:
            left = [each._replace(rows=each.rows * (1 - share)) for each in own] + left
            own = [each._replace(rows=each.rows * share) for each in own if share]
        if own:
            yield part, _workload(tuple(own), part, geometry, plan.growth, disorder)


@functools.lru_cache(maxsize=4096)
def _workload(
    bins: tuple[Bin, ...], part: Part, geometry: Geometry, growth: float, disorder: tuple[float, ...]
) -> Workload:
    scheme, finest = part.scheme(geometry), part.cuts[-1]
    in_warp, in_block = (geometry.threads_in(level) / scheme.team for level in ("warp", "block"))
    rows, nonzeros = sum(each.rows for each in bins), sum(each.rows * each.mean for each in bins)
    longest = min(bins[-1].longest, part.longest or math.inf)
    cap = min((cut.size for cut in part.cuts if cut.splits_rows), default=math.inf)

    sizes = _sizes_over_rows(bins, finest, cap) if scheme.multirow else _sizes_within_rows(bins, cap)
    if scheme.sliced:
        threads = geometry.threads_in(finest.level)
        sizes = [(size / threads, count * threads) for size, count in sizes]
    boxes = sum(count for _, count in sizes)
    spread = [(float(math.ceil(size / (scheme.team * part.load))), count / boxes) for size, count in sizes]
    mean, most = _expected_max(1, spread), spread[-1][0]

    def slowest_of(siblings: float) -> float:
        alike = part.sort or (scheme.sliced and siblings <= geometry.threads_in(finest.level))
        unlikeness = 0 if alike else disorder[(siblings > 2) + (siblings > 16)] ** 0.5
        return mean + unlikeness * (_expected_max(max(siblings, 1), spread) - mean)

    blocks = passes = float(math.ceil(boxes / in_block))
    steps, block_steps, max_steps = slowest_of(in_warp), slowest_of(in_block), most
    if len(part.cuts) > 1:  # A box's owner works in passes, and leaves workers idle in the last.
        top = part.cuts[0]
        owners, workers = _sizes_over_rows(bins, top, math.inf), geometry.threads_in(top.level) / scheme.team
        turns = [(math.ceil(size * boxes / max(nonzeros, rows) / workers), count) for size, count in owners]
        per_block = in_block / workers
        blocks = math.ceil(sum(count for _, count in owners) / per_block)
        idle_factor = max(sum(turn * count for turn, count in turns) / per_block / passes, 1)
        passes, steps = passes * idle_factor, steps / idle_factor**0.5
        max_steps = max(most, turns[-1][0] * block_steps)
    if even := most <= growth * steps * 1.0001:
        steps = block_steps = most

    joined = max(geometry.threads_in(scheme.join) / scheme.team, 1)
    pieces, max_pieces = 0.0, 0.0
    if cap < math.inf:
        reach = max(nonzeros / boxes, 1) * joined if scheme.multirow else cap * joined
        ends = boxes / joined * (1 - rows / max(nonzeros, rows)) if scheme.multirow else (boxes - rows) / joined
        pieces, max_pieces = ends + min(ends, rows), (longest / reach + 1) * (ends > 0)

    # Blocks of like boxes are as unequal as those are; blocks of shuffled ones all hold about the mean.
    classes: dict[float, float] = {}
    for (size, count), (steps_taken, _) in zip(sizes, spread, strict=True):
        classes[steps_taken] = classes.get(steps_taken, 0) + size * count
    places, shuffled = max(sum(classes.values()), 1), 0 if part.sort else disorder[-1]
    alike = sum(size * count * size * min(boxes / blocks, max(count, in_block / 4)) for size, count in sizes)
    block_squares = shuffled * places**2 / blocks + (1 - shuffled) * alike
    class_squares = nonzeros**2 * (sum((size / places) ** 2 for size in classes.values()) if part.sort else 1)
    walk = steps, block_steps, max_steps, even
    return Workload(rows, nonzeros, boxes, blocks, passes, *walk, pieces, max_pieces, block_squares, class_squares)


def _sizes_within_rows(bins: tuple[Bin, ...], cap: float) -> Distribution:
    """Return the sizes of boxes that are a row, or at most `cap` nonzeros of one. A bin counts as its two ends."""
    sizes, full = [], 0.0
    for longest, rows, mean in bins:
        for length in (max(2 * mean - longest, 0.8 * mean), longest) if mean < longest else (mean,):
            count, whole = rows / (1 + (mean < longest)), max(math.ceil(length / cap) - 1, 0)
            sizes.append((length - whole * cap if whole else length, count))
            full += whole * count
    return sorted(sizes) + [(cap, full)] * (full > 0)


def _sizes_over_rows(bins: tuple[Bin, ...], cut: Cut, cap: float) -> Distribution:
    """Return the sizes of the boxes of one cut, where an empty row counts as a nonzero."""
    if cut.one_row:
        return _sizes_within_rows(bins, min(cap, cut.size if cut.partition == "runs" else math.inf))
    rows, places = sum(each.rows for each in bins), sum(each.rows * max(each.mean, 1) for each in bins)
    size, mean = cut.size, places / rows
    if cut.partition == "nonzeros":
        return [(min(size, places), max(places / size, 1))]
    if cut.partition == "merge_path":  # Where rows are short, their ends take more of the steps.
        shares = [(max(each.mean, 1) / (max(each.mean, 1) + 1), each.rows * (max(each.mean, 1) + 1)) for each in bins]
        return [(min(size * share, places), steps / size) for share, steps in shares]
    if cut.partition == "rows":  # A box has one row of each length, among others of the mean length.
        others = min(size, rows) - 1
        return [(min(each.longest + others * mean, cap), each.rows / size) for each in bins]
    # A balanced box runs on to the end of a row, which is more likely a long one.
    ends = [(size + max(each.longest - 1, 0) / 2, each.rows * max(each.mean, 1)) for each in bins]
    ends = [(max(length, each.longest), weight) for (length, weight), each in zip(ends, bins, strict=True)]
    return [(min(length, places, cap), weight / length) for length, weight in ends]


def _expected_max(draws: float, spread: Distribution) -> float:
    """Return the expected maximum of so many independent draws. The weights add up to 1."""
    below = before = total = 0.0
    for value, weight in spread:
        below += weight
        total, before = total + value * (below**draws - before), below**draws
    return total


# ---- Instructions, bytes and clocks

LATENCY, BARRIER = 300, 60  # These are rough numbers of clocks.


class Counts(NamedTuple):
    """The totals of one or more parts, for one panel of B."""

    gathers: float = 1
    slots: float = 1  # Slots hold gathers and padding.
    blocks: float = 1
    warps: float = 1
    steps: float = 0  # The steps of all warps together.
    pieces: float = 0
    nbytes: float = 1  # The bytes of A.
    instructions: float = 0
    shuffles: float = 0
    loose_lines: float = 0  # The accesses to A and C that do not coalesce.
    block_clocks: float = 1  # The total time that blocks stay resident, if they wait only for their own loads.
    block_squares: float = 0
    class_squares: float = 0
    # These are weighted by the number of gathers.
    log_load: float = 0
    log_team: float = 0
    sorted: float = 0
    multirow: float = 0
    joined: float = 0
    nested: float = 0
    even: float = 0
    # Parts combine these by their maximum.
    longest_clocks: float = 0
    fix_up_clocks: float = 0


def count_work(plan: BoxesPlan, part: Part, work: Workload, precision: Precision, index_bytes: int) -> Counts:
    """Count the instructions, bytes and clocks of a part's workload, before any limits of the GPU apply."""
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
    additions = work.max_pieces / 16 if plan.atomic else math.ceil(work.max_pieces / adders / (4 if sums <= 8 else 1))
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
        longest_clocks=fixed + work.max_steps * per_step,
        fix_up_clocks=(work.pieces > 0) * (3 + additions) * LATENCY,
    )
