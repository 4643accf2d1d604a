"""Estimates how a part would lay out its rows, from a histogram of their lengths and without encoding them."""

import bisect
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gsparse.ops.spmm.boxes.parts import Cut, Geometry, Part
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
    most_steps: float  # The steps of the slowest warp of all, in all its passes.
    even: bool  # All warps take the same steps, so they need no offsets.
    pieces: float  # The partial sums that go through memory.
    most_pieces: float  # The most pieces of any one row.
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
    steps, block_steps, most_steps = slowest_of(in_warp), slowest_of(in_block), most
    if len(part.cuts) > 1:  # A box's owner works in passes, and leaves workers idle in the last.
        top = part.cuts[0]
        owners, workers = _sizes_over_rows(bins, top, math.inf), geometry.threads_in(top.level) / scheme.team
        turns = [(math.ceil(size * boxes / max(nonzeros, rows) / workers), count) for size, count in owners]
        per_block = in_block / workers
        blocks = math.ceil(sum(count for _, count in owners) / per_block)
        idle_factor = max(sum(turn * count for turn, count in turns) / per_block / passes, 1)
        passes, steps, most_steps = (
            passes * idle_factor,
            steps / idle_factor**0.5,
            max(most, turns[-1][0] * block_steps),
        )
    if even := most <= growth * steps * 1.0001:
        steps = block_steps = most

    joined = max(geometry.threads_in(scheme.join) / scheme.team, 1)
    pieces, most_pieces = 0.0, 0.0
    if cap < math.inf:
        reach = max(nonzeros / boxes, 1) * joined if scheme.multirow else cap * joined
        ends = boxes / joined * (1 - rows / max(nonzeros, rows)) if scheme.multirow else (boxes - rows) / joined
        pieces, most_pieces = ends + min(ends, rows), (longest / reach + 1) * (ends > 0)

    # Blocks of like boxes are as unequal as those are; blocks of shuffled ones all hold about the mean.
    classes: dict[float, float] = {}
    for (size, count), (steps_taken, _) in zip(sizes, spread, strict=True):
        classes[steps_taken] = classes.get(steps_taken, 0) + size * count
    places, shuffled = max(sum(classes.values()), 1), 0 if part.sort else disorder[-1]
    alike = sum(size * count * size * min(boxes / blocks, max(count, in_block / 4)) for size, count in sizes)
    block_squares = shuffled * places**2 / blocks + (1 - shuffled) * alike
    class_squares = nonzeros**2 * (sum((size / places) ** 2 for size in classes.values()) if part.sort else 1)
    walk = steps, block_steps, most_steps, even
    return Workload(rows, nonzeros, boxes, blocks, passes, *walk, pieces, most_pieces, block_squares, class_squares)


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
    # A balanced box runs on to the end of a row, which is likelier a long one.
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
