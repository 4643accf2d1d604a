"""Lays out one part box by box: which nonzeros each seat walks through, and where its sums go."""

from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gsparse.core.xp import Array, counts_to_offsets, expand_offsets, move_to, namespace, sorted_unique
from gsparse.matrices.workspace import Workspace
from gsparse.ops.spmm.boxes.limits import check_counts, check_seats
from gsparse.ops.spmm.boxes.parts import Part
from gsparse.ops.spmm.boxes.seating import Seating, seating_of

if TYPE_CHECKING:
    from gsparse.ops.spmm.boxes.plan import BoxesPlan

NO_TARGET = 0xFFFF_FFFF
PIECE = 0x8000_0000  # marks a target that is a piece of a split row, not a row of C
FEW = 2**14  # on so few rows or boxes, NumPy is done before CuPy has launched its kernels
MOST_FREE_SLOTS = 2**26
# The temporary arrays take this much for each row, for each box of a cut, and for each set of siblings.
ROW_BYTES, BOX_BYTES, SIBLINGS_BYTES = 110, 160, 32


class Rows(NamedTuple):
    """The rows, or bundles, that a part takes, in 32 bits."""

    names: Array  # what a target calls them
    starts: Array  # in the bundles' indices
    lengths: Array


@dataclass(frozen=True)
class Arrangement:
    """The siblings are a warp's threads, or without interleaving just one."""

    part: Part
    rows: Rows | None  # BITMAP: in the order of the stream
    stream: Array | None  # BITMAP: their offsets in it
    passes: int  # of all blocks together
    first_passes: Array | None  # of each block, and the end, unless each has one
    spans: Array  # where each seat's box begins, and where it ends. TOTAL: in the indices. BITMAP: in the stream
    offsets: Array  # the first step of each set of siblings, and the end
    boxes: Array  # for each seat. TOTAL: its target. BITMAP: twice the index of its first, plus 1 if it ends a sum
    targets: Array | None  # BITMAP: one for each sum
    pieces: Array  # for each piece of a split row: that row, its first piece, its number of pieces, its counter
    split_rows: int


def arrange(
    rows: Rows, part: Part, plan: "BoxesPlan", workspace: Workspace, first_piece: int, first_counter: int
) -> Arrangement:
    scheme, xp = part.scheme(plan.geometry), _library_for(rows, part, plan, workspace)
    names, starts, lengths = (move_to(array, xp) for array in rows)
    if part.sort:  # rows that take equally many steps keep their order, and so their locality
        order = xp.argsort(-lengths // (scheme.team * part.load), kind="stable")
        names, starts, lengths = names[order], starts[order], lengths[order]
        del order
    # An empty row takes one place in the stream, so that some box owns it and writes its zeros.
    stream = counts_to_offsets(xp.maximum(lengths, 1))
    seating = seating_of(stream, part, plan.geometry)
    begins, ends = seating.boxes[:-1], seating.boxes[1:]
    seat_count = seating.passes * plan.geometry.threads_in("block") // scheme.team
    check_counts(seating.passes * plan.block_size)
    check_seats(seat_count, xp)
    taken = int(seating.seats.max()) + 1

    def by_seat(values: Array, vacant: int = 0) -> Array:
        seated = xp.full(seat_count, vacant, np.int64)
        seated[seating.seats] = values
        return seated

    if not scheme.multirow and len(begins) == len(names):
        boxes, targets, pieces, split_rows = by_seat(names, NO_TARGET), None, xp.zeros((0, 4), np.int64), 0
        begins, sizes = starts, lengths
    else:
        sum_ends = _sum_ends(stream, seating, max(plan.geometry.threads_in(scheme.join) // scheme.team, 1))
        owner = xp.searchsorted(stream, sum_ends) - 1
        targets, pieces, split_rows = _targets(owner, names.astype(np.int64), first_piece, first_counter)
        first, sizes = xp.searchsorted(sum_ends, begins, side="right"), ends - begins
        closes = sum_ends[xp.searchsorted(sum_ends, ends)] == ends
        if scheme.multirow:
            boxes = by_seat(2 * first + closes)
        else:
            boxes, targets, row = by_seat(xp.where(closes, targets[first], NO_TARGET), NO_TARGET), None, owner[first]
            begins, sizes = begins - stream[row] + starts[row], xp.minimum(sizes, lengths[row])

    spans = xp.zeros((2, seat_count), np.uint32)  # The stream has fewer than 2^32 places.
    spans[0][seating.seats], spans[1][seating.seats] = begins, begins + sizes
    offsets = _step_offsets(by_seat(sizes), scheme.team, part.load, plan)
    walked = (Rows(names, starts, lengths), stream) if scheme.multirow else (None, None)
    arrays = seating.first_passes, spans, offsets, boxes[:taken], targets, pieces
    return Arrangement(part, walked[0], walked[1], seating.passes, *arrays, split_rows)


def _library_for(rows: Rows, part: Part, plan: "BoxesPlan", workspace: Workspace) -> ModuleType:
    scheme, count = part.scheme(plan.geometry), len(rows.lengths)
    sliced = plan.geometry.threads_in(part.cuts[-1].level) if scheme.sliced else 1
    smallest = min((cut.size for cut in part.cuts if cut.partition != "rows"), default=0)
    boxes = int(rows.lengths.sum()) * sliced // smallest if smallest else 0
    if namespace(rows.lengths) is np and max(count, boxes) <= FEW:
        return np
    if smallest or scheme.multirow or len(part.cuts) > 1:  # Such a part searches its rows for the ends of its boxes.
        boxes += count * (1 if smallest else sliced)
    siblings = max(count, boxes) * scheme.team // plan.siblings
    return workspace.library_for(count * ROW_BYTES + boxes * BOX_BYTES + siblings * SIBLINGS_BYTES)


def _sum_ends(stream: Array, seating: Seating, joined_seats: int) -> Array:
    """A sum ends with its row, or with the last of the boxes that a scan joins."""
    group = seating.seats // joined_seats
    return sorted_unique(namespace(stream).concatenate([stream[1:], seating.boxes[1:-1][group[1:] != group[:-1]]]))


def _targets(owner: Array, names: Array, first_piece: int, first_counter: int) -> tuple[Array, Array, int]:
    """Where each sum goes, given the (rising) index in `names` that it belongs to; the pieces; the split rows."""
    xp = namespace(owner)
    if len(owner) == len(names):
        return names, xp.zeros((0, 4), np.int64), 0
    sums = xp.diff(xp.searchsorted(owner, xp.arange(len(names) + 1)))
    split = xp.flatnonzero(sums > 1)
    piece_offsets = counts_to_offsets(sums[split])
    columns = [names[split], first_piece + piece_offsets[:-1], sums[split], first_counter + xp.arange(len(split))]
    pieces = xp.stack(columns, axis=1)[expand_offsets(piece_offsets)]
    targets = names[owner]
    targets[sums[owner] > 1] = PIECE + first_piece + xp.arange(len(pieces))
    return targets, pieces, len(split)


def _step_offsets(sizes: Array, team: int, load: int, plan: "BoxesPlan") -> Array:
    """Siblings are padded to the longest of them, and all alike if that stays within the cap on growth."""
    xp, siblings = namespace(sizes), plan.siblings
    sizes = sizes.reshape(-1, siblings // team).max(axis=1) if team < siblings else sizes
    steps, repeats = -(-sizes // (team * load)), max(team // siblings, 1)  # A large team has several sets of siblings.
    longest, threads, count = int(steps.max()), plan.geometry.threads_in("block"), len(steps) * repeats
    # The last block is partly vacant anyway, so its padding is free, unless a huge box makes that huge too.
    free = threads // siblings if longest * load * threads <= MOST_FREE_SLOTS else 0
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
