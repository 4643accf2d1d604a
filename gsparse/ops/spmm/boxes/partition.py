"""Cuts a part's stream of nonzeros into boxes, and assigns each of the finest boxes to a worker.

A list of boxes is their offsets: where each begins in the stream, and where the last ends. A worker is the thread, or
the team of threads, that runs one box. Workers are numbered through the warps of a block, and then through the blocks.
If a box holds more boxes than its owner has workers, the block makes several passes, and each pass has workers of its
own.
"""

from typing import NamedTuple

from gsparse.core.xp import Array, counts_to_offsets, expand_offsets, namespace, sorted_unique
from gsparse.ops.spmm.boxes.parts import WARP, Cut, Geometry, Part

# ---- The five partitions


def divide(parents: Array, rows: Array, cut: Cut) -> Array:
    """Return the boxes into which a cut divides its parents. Every row holds at least one place of the stream."""
    xp = namespace(rows)
    if cut.partition == "nonzeros":
        return chop(parents, cut.size)
    if cut.partition == "merge_path":
        return _merge_path(parents, rows, cut.size)
    pieces = cut_rows_at(parents, rows)
    if cut.partition == "runs":
        return chop(pieces, cut.size)
    if cut.partition == "balanced":
        return _balanced(parents, pieces, cut.size)
    return pieces if cut.size == 1 else pieces[chop(xp.searchsorted(pieces, parents), cut.size)]


def cut_rows_at(parents: Array, rows: Array) -> Array:
    """Return the offsets of the rows, with a further cut wherever a parent box ends."""
    return rows if len(parents) == 2 else sorted_unique(namespace(rows).concatenate([parents, rows]))


def chop(offsets: Array, size: int | Array) -> Array:
    """Cut each run into pieces of `size`, of which the last may be shorter. Each run may have a size of its own."""
    xp = namespace(offsets)
    run, piece = rank_in_runs(counts_to_offsets(-(-xp.diff(offsets) // size)))
    return xp.concatenate([offsets[run] + piece * (size[run] if xp.ndim(size) else size), offsets[-1:]])  # type: ignore[index]


def rank_in_runs(offsets: Array) -> tuple[Array, Array]:
    """Return, for each item of these runs, its run and its position in that run."""
    run = expand_offsets(offsets)
    return run, namespace(offsets).arange(len(run)) - offsets[run]


def _merge_path(parents: Array, rows: Array, size: int) -> Array:
    """Cut every `size` steps. A step is a nonzero or a row's end, so row i begins i steps after its first nonzero."""
    xp = namespace(rows)
    steps = chop(parents + xp.searchsorted(rows, parents, side="right") - 1, size)
    return sorted_unique(steps - xp.searchsorted(rows + xp.arange(len(rows)), steps, side="right") + 1)


def _balanced(parents: Array, pieces: Array, size: int) -> Array:
    """Cut at the first row end past each `size` nonzeros. Pointer doubling finds all cuts in log n rounds."""
    xp = namespace(pieces)
    parent_end = parents[xp.searchsorted(parents[:-1], pieces, side="right")]
    jump = xp.searchsorted(pieces, xp.minimum(pieces + size, parent_end))
    starts = xp.zeros(1, jump.dtype)
    while int(starts[-1]) < len(pieces) - 1:
        starts, jump = xp.concatenate([starts, jump[starts]]), jump[jump]
    return pieces[sorted_unique(starts)]


# ---- Assigning boxes to workers


class Assignment(NamedTuple):
    """A part's finest boxes, and the worker that runs each."""

    boxes: Array  # The offsets of the boxes in the stream.
    workers: Array  # Each box's worker.
    passes: int  # The passes of all blocks together.
    first_passes: Array | None  # Each block's first pass and then the end, or None if each makes one pass.


def assign_workers(rows: Array, part: Part, geometry: Geometry) -> Assignment:
    """Cut a part into its finest boxes, and assign each to a worker. `rows` holds the rows' offsets in the stream."""
    xp, scheme, finest = namespace(rows), part.scheme(geometry), part.cuts[-1]
    whole = rows[:: len(rows) - 1]
    if len(part.cuts) == 1 and not scheme.sliced:
        boxes = rows if finest.partition == "rows" and not scheme.multirow else divide(whole, rows, finest)
        count = len(boxes) - 1
        return Assignment(boxes, xp.arange(count), -(-count * scheme.team // geometry.threads_in("block")), None)

    boxes, by_level = whole, {}
    for cut in part.cuts:
        boxes = by_level[cut.level] = divide(boxes, rows, cut)
    if scheme.sliced:
        boxes = chop(boxes, -(-xp.diff(boxes) // geometry.threads_in(finest.level)))
    elif not scheme.multirow:  # Each row has a team.
        boxes = cut_rows_at(boxes, rows)
    in_warp = geometry.threads_in("warp") // scheme.team
    workers, first_passes = _assign_nested(boxes, by_level.get("warp"), by_level.get("block"), in_warp, geometry)
    return Assignment(boxes, workers, int(first_passes[-1]), first_passes if len(part.cuts) > 1 else None)


def _assign_nested(
    boxes: Array, warp_boxes: Array | None, block_boxes: Array | None, in_warp: int, geometry: Geometry
) -> tuple[Array, Array]:
    """Return each box's worker and each block's first pass, for a part with boxes on several levels.

    Boxes form batches of `in_warp`, which a warp runs one at a time. The batches of one warp-level box are a task. A
    block works in rounds, which give each of its warps one task, and last as many passes as the longest has batches.
    """
    xp, warps = namespace(boxes), geometry.block_size // WARP
    parents = xp.searchsorted(boxes, block_boxes if warp_boxes is None else warp_boxes)
    batches = chop(parents, in_warp)
    tasks = xp.arange(len(batches)) if warp_boxes is None else xp.searchsorted(batches, parents)
    task_starts = boxes[batches[tasks]]
    blocks = xp.searchsorted(task_starts, task_starts[:: len(tasks) - 1] if block_boxes is None else block_boxes)
    rounds = chop(blocks, warps)

    round_of_task, warp_of_task = rank_in_runs(rounds)
    passes = xp.zeros((len(rounds) - 1, warps), tasks.dtype)
    passes[round_of_task, warp_of_task] = xp.diff(tasks)
    first_passes = counts_to_offsets(passes.max(axis=1))
    task, turn = rank_in_runs(tasks)
    warp_of_batch = (first_passes[round_of_task[task]] + turn) * warps + warp_of_task[task]
    batch, member = rank_in_runs(batches)
    if block_boxes is not None:
        first_passes = first_passes[xp.searchsorted(rounds, blocks)]
    return warp_of_batch[batch] * in_warp + member, first_passes
