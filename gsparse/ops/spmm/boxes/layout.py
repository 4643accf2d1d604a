"""Lays out a part box by box: the nonzeros that each worker multiplies, their slots, and the target of each sum.

Slots form an array [step][sibling][load], which several parts can share. walk.cuh draws it.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from types import ModuleType
from typing import NamedTuple

import numpy as np

from gsparse.core.errors import PlanError
from gsparse.core.xp import Array, counts_to_offsets, expand_offsets, move_to, namespace, sorted_unique
from gsparse.matrices.workspace import Workspace
from gsparse.ops.spmm.boxes.parts import Assignment, BoxesConfig, Part, assign_workers

# ---- Limits

WORKER_BYTES, SLOT_BYTES = 48, 32  # The encoder holds at least so many bytes at once for each.
SURE_TO_FIT = 2**30


def check_counts(threads: int, pieces: int = 0) -> None:
    if threads >= 2**32 or pieces >= 2**31:
        raise PlanError("the plan needs more than 2^32 threads or 2^31 partial sums for this matrix")


def check_workers(workers: int, xp: ModuleType) -> None:
    _check_memory(workers * WORKER_BYTES, f"it launches threads for {workers:,} boxes, vacant ones included", xp)


def check_slots(slots: int, bundle: int, xp: ModuleType) -> None:
    _check_memory(slots * (SLOT_BYTES + 4 * bundle), f"it stores {slots * bundle:,} values, padding included", xp)


def _check_memory(needed: int, cause: str, xp: ModuleType) -> None:
    """Refuse a plan whose idle workers or padding would outgrow the memory, before they are laid out."""
    if needed > SURE_TO_FIT and needed > (memory := _total_memory(xp)):
        raise PlanError(
            f"the plan is too large for this matrix: {cause}, "
            f"and encoding that takes over {needed / 1e9:,.0f} GB of memory, of {memory / 1e9:,.0f} GB in all"
        )


def _total_memory(xp: ModuleType) -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if xp is np else xp.cuda.runtime.memGetInfo()[1]


# ---- The layout of one part

NO_TARGET = 0xFFFF_FFFF
PIECE = 0x8000_0000  # This bit marks a target that is a piece of a split row, not a row of C.
MAX_HOST_ITEMS = 2**14  # On so few rows or boxes, NumPy is done before CuPy has launched its kernels.
MAX_FREE_SLOTS = 2**26
# The temporary arrays take this much for each row, for each box of a cut, and for each set of siblings.
ROW_BYTES, BOX_BYTES, SIBLINGS_BYTES = 110, 160, 32


class Rows(NamedTuple):
    """The rows, or bundles, that one part takes, as 32-bit arrays."""

    ids: Array  # Each row's number in C.
    starts: Array  # Each row's first position in the bundles' indices.
    lengths: Array


@dataclass(frozen=True)
class PartLayout:
    """The layout of one part. Siblings are the threads of a warp, or single threads without interleaving."""

    part: Part
    rows: Rows | None  # BITMAP only: the rows, in the order of the stream.
    stream: Array | None  # BITMAP only: the offsets of those rows in the stream.
    passes: int  # The passes of all blocks together.
    first_passes: Array | None  # Each block's first pass and then the end, or None if each makes one pass.
    spans: Array  # Each worker's range: in the indices for TOTAL, and in the stream for BITMAP.
    offsets: Array  # The first step of each set of siblings, and then the end.
    # One number for each worker. For TOTAL it is the target. For BITMAP it is twice the index of the box's first
    # target, plus 1 if the box ends a sum.
    boxes: Array
    targets: Array | None  # BITMAP only: the target of each sum.
    pieces: Array  # For each piece: its row, and that row's first piece, number of pieces and semaphore.
    split_rows: int


def lay_out_part(
    rows: Rows, part: Part, plan: BoxesConfig, workspace: Workspace, first_piece: int, first_counter: int
) -> PartLayout:
    """Lay out one part. Its pieces and semaphores are numbered from `first_piece` and `first_counter`."""
    scheme, xp = part.scheme(plan.geometry), _library_for(rows, part, plan, workspace)
    ids, starts, lengths = (move_to(array, xp) for array in rows)
    if part.sort:  # Rows that take equally many steps keep their order, and so their locality.
        order = xp.argsort(-lengths // (scheme.team * part.load), kind="stable")
        ids, starts, lengths = ids[order], starts[order], lengths[order]
        del order
    # An empty row takes one place in the stream, so that some box owns it and writes its zeros.
    stream = counts_to_offsets(xp.maximum(lengths, 1))
    assignment = assign_workers(stream, part, plan.geometry)
    begins, ends = assignment.boxes[:-1], assignment.boxes[1:]
    worker_count = assignment.passes * plan.geometry.threads_in("block") // scheme.team
    check_counts(assignment.passes * plan.block_size)
    check_workers(worker_count, xp)
    taken = int(assignment.workers.max()) + 1

    def by_worker(values: Array, idle: int = 0) -> Array:
        result = xp.full(worker_count, idle, np.int64)
        result[assignment.workers] = values
        return result

    if not scheme.multirow and len(begins) == len(ids):
        boxes, targets, pieces, split_rows = by_worker(ids, NO_TARGET), None, xp.zeros((0, 4), np.int64), 0
        begins, sizes = starts, lengths
    else:
        sum_ends = _sum_ends(stream, assignment, max(plan.geometry.threads_in(scheme.join) // scheme.team, 1))
        owner = xp.searchsorted(stream, sum_ends) - 1
        targets, pieces, split_rows = _targets(owner, ids.astype(np.int64), first_piece, first_counter)
        first, sizes = xp.searchsorted(sum_ends, begins, side="right"), ends - begins
        closes = sum_ends[xp.searchsorted(sum_ends, ends)] == ends
        if scheme.multirow:
            boxes = by_worker(2 * first + closes)
        else:
            boxes, targets, row = by_worker(xp.where(closes, targets[first], NO_TARGET), NO_TARGET), None, owner[first]
            begins, sizes = begins - stream[row] + starts[row], xp.minimum(sizes, lengths[row])

    spans = xp.zeros((2, worker_count), np.uint32)  # The stream has fewer than 2^32 places.
    spans[0][assignment.workers], spans[1][assignment.workers] = begins, begins + sizes
    offsets = _step_offsets(by_worker(sizes), scheme.team, part.load, plan)
    walked = (Rows(ids, starts, lengths), stream) if scheme.multirow else (None, None)
    arrays = assignment.first_passes, spans, offsets, boxes[:taken], targets, pieces
    return PartLayout(part, walked[0], walked[1], assignment.passes, *arrays, split_rows)


def _library_for(rows: Rows, part: Part, plan: BoxesConfig, workspace: Workspace) -> ModuleType:
    """Return NumPy or CuPy, whichever suits the size of the part's temporary arrays."""
    scheme, count = part.scheme(plan.geometry), len(rows.lengths)
    sliced = plan.geometry.threads_in(part.cuts[-1].level) if scheme.sliced else 1
    smallest = min((cut.size for cut in part.cuts if cut.partition != "rows"), default=0)
    boxes = int(rows.lengths.sum()) * sliced // smallest if smallest else 0
    if namespace(rows.lengths) is np and max(count, boxes) <= MAX_HOST_ITEMS:
        return np
    if smallest or scheme.multirow or len(part.cuts) > 1:  # Such a part searches its rows for the ends of its boxes.
        boxes += count * (1 if smallest else sliced)
    siblings = max(count, boxes) * scheme.team // plan.siblings
    return workspace.library_for(count * ROW_BYTES + boxes * BOX_BYTES + siblings * SIBLINGS_BYTES)


def _sum_ends(stream: Array, assignment: Assignment, joined_workers: int) -> Array:
    """Return where each sum ends in the stream: with its row, or with the last of the boxes that a scan joins."""
    group = assignment.workers // joined_workers
    return sorted_unique(namespace(stream).concatenate([stream[1:], assignment.boxes[1:-1][group[1:] != group[:-1]]]))


def _targets(owner: Array, ids: Array, first_piece: int, first_counter: int) -> tuple[Array, Array, int]:
    """Return each sum's target, the table of pieces, and the number of split rows.

    `owner` holds each sum's index in `ids`, in rising order.
    """
    xp = namespace(owner)
    if len(owner) == len(ids):
        return ids, xp.zeros((0, 4), np.int64), 0
    sums = xp.diff(xp.searchsorted(owner, xp.arange(len(ids) + 1)))
    split = xp.flatnonzero(sums > 1)
    piece_offsets = counts_to_offsets(sums[split])
    columns = [ids[split], first_piece + piece_offsets[:-1], sums[split], first_counter + xp.arange(len(split))]
    pieces = xp.stack(columns, axis=1)[expand_offsets(piece_offsets)]
    targets = ids[owner]
    targets[sums[owner] > 1] = PIECE + first_piece + xp.arange(len(pieces))
    return targets, pieces, len(split)


def _step_offsets(sizes: Array, team: int, load: int, plan: BoxesConfig) -> Array:
    """Return the first step of each set of siblings, and then the end.

    Siblings are padded to the longest of them. All sets are padded alike if that stays within the cap on growth.
    """
    xp, siblings = namespace(sizes), plan.siblings
    sizes = sizes.reshape(-1, siblings // team).max(axis=1) if team < siblings else sizes
    steps, repeats = -(-sizes // (team * load)), max(team // siblings, 1)  # A large team has several sets of siblings.
    longest, threads, count = int(steps.max()), plan.geometry.threads_in("block"), len(steps) * repeats
    # The last block is partly idle anyway, so its padding is free, unless a huge box makes that huge too.
    free = threads // siblings if longest * load * threads <= MAX_FREE_SLOTS else 0
    if longest * (count - free) <= plan.growth * (int(steps.sum()) * repeats):
        offsets = xp.arange(count + 1)
        offsets *= longest
        return offsets
    if repeats == 1:
        return counts_to_offsets(steps)
    offsets = xp.zeros(count + 1, np.int64)
    ends = offsets[1:].reshape(-1, repeats)
    xp.multiply(steps[:, None], xp.arange(1, repeats + 1), out=ends)
    ends += counts_to_offsets(steps)[:-1, None] * repeats
    return offsets


# ---- The slots of nonzeros


class SlotSlab(NamedTuple):
    """The contents of the slots in a range of steps."""

    steps: slice
    sources: Array  # Each slot's position in the indices, or the number of indices for padding.
    columns: Array  # Each slot's column, less the base of its box, or -1 for padding.
    marks: Array | None  # BITMAP only: for each step and sibling, a bit for each slot that ends a row within its box.


class Slots:
    """The slots of one BITMAP part, or of TOTAL parts with the same load.

    A team's threads take turns, so that together they gather neighbouring rows of B.
    """

    def __init__(self, parts: Sequence[PartLayout], plan: BoxesConfig, workspace: Workspace) -> None:
        xp, self._plan, self._workspace = workspace.xp, plan, workspace
        self.load, self.multirow = parts[0].part.load, parts[0].targets is not None
        *self.first_steps, self.steps = accumulate((int(each.offsets[-1]) for each in parts), initial=0)
        check_slots(self.steps * plan.siblings * self.load, plan.bundle, xp)
        *self._first_workers, _ = accumulate((each.spans.shape[1] for each in parts), initial=0)
        described = zip(parts, self.first_steps, self._first_workers, strict=True)
        self._groups = _concatenate([move_to(_groups(*each, plan), xp) for each in described])
        self._spans = _concatenate([move_to(each.spans, xp) for each in parts])
        rows = parts[0].rows
        self._rows = rows and [move_to(each, xp) for each in (parts[0].stream, rows.starts, rows.lengths)]

    def bases(self, part: int, workers: int, indices: Array) -> Array:
        """Return the first column of each of a part's boxes, from which relative columns count."""
        return _take(indices, self._spans[0, self._first_workers[part] :][:workers].astype(np.int64)).astype(np.int64)

    def slabs(self, indices: Array) -> Iterator[SlotSlab]:
        """Yield the slots in slabs that fit the workspace."""
        slot_bytes = 32 + 48 / self.load + 8 * self._plan.bundle + 32 * self.multirow
        for steps in self._workspace.ranges(self.steps, self._plan.siblings * self.load * slot_bytes):
            yield self._slab(steps, indices)

    def _slab(self, steps: slice, indices: Array) -> SlotSlab:
        xp = self._workspace.xp
        step = xp.arange(steps.start, steps.stop)
        group = xp.searchsorted(self._groups[0], step, side="right") - 1
        first_step, thread, team = self._groups.take(group[:, None, None], axis=1)
        worker, member = xp.divmod(thread + xp.arange(self._plan.siblings)[:, None], team)
        begin, end = self._spans.take(worker, axis=1).astype(np.int64)
        place = begin + member + ((step[:, None, None] - first_step) * self.load + xp.arange(self.load)) * team
        real, marks = place < end, None
        if self._rows:
            place, real, marks = _locate_in_rows(place, end, *self._rows)

        sources = xp.where(real, place, len(indices))
        columns = _take(indices, sources)
        if self._plan.relative:
            columns -= _take(indices, begin)
        return SlotSlab(steps, sources, xp.where(real, columns, -1), marks)


def _groups(layout: PartLayout, first_step: int, first_worker: int, plan: BoxesConfig) -> Array:
    """Return the first step, the first thread and the team size of each set of siblings that has any steps."""
    xp, team = namespace(layout.offsets), layout.part.scheme(plan.geometry).team
    busy = xp.flatnonzero(layout.offsets[1:] != layout.offsets[:-1])
    threads = busy * plan.siblings + first_worker * team
    return xp.stack([layout.offsets[busy] + first_step, threads, xp.full(len(busy), team)])


def _concatenate(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else namespace(arrays[0]).concatenate(arrays, axis=1)


def _locate_in_rows(
    place: Array, end: Array, stream: Array, starts: Array, lengths: Array
) -> tuple[Array, Array, Array]:
    """Map places in the stream to positions in the indices. Also return which are nonzeros, and the row-end marks."""
    xp = namespace(place)
    row = xp.searchsorted(stream[:-1], place, side="right") - 1
    along, length = place - stream[row], lengths[row]
    marked = (along + 1 >= length) & (place + 1 < end)
    marks = (marked.astype(np.uint8) << xp.arange(place.shape[-1], dtype=np.uint8)).sum(axis=-1, dtype=np.uint8)
    return starts[row] + along, (place < end) & (length > 0), marks


def _take(indices: Array, places: Array) -> Array:
    """Gather from `indices`. A position past the end gives an arbitrary index."""
    xp = namespace(indices)
    return indices.take(xp.minimum(places, len(indices) - 1)) if len(indices) else xp.zeros(places.shape, np.int32)
