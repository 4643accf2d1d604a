"""Gives every nonzero of one part its slot, and every sum its target."""

from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gsparse.kernels.boxes.bundles import Bundles
from gsparse.kernels.boxes.cutting import ranks
from gsparse.kernels.boxes.parts import Part
from gsparse.kernels.boxes.seating import Seating, seating_of
from gsparse.xp import Array, distinct, moved, namespace, offsets_of, owners_of

if TYPE_CHECKING:
    from gsparse.kernels.boxes.plan import BoxesPlan

NO_TARGET = 0xFFFF_FFFF
PIECE = 0x8000_0000  # marks a target that is a piece of a split row, not a row of C
FEW = 2**14  # on so few rows or boxes, NumPy is done before CuPy has launched its kernels


class Rows(NamedTuple):
    """The rows, or bundles, that a part takes."""

    names: Array  # what a target calls them
    starts: Array  # in the bundles' indices
    lengths: Array


@dataclass(frozen=True)
class Arrangement:
    """Slots are an array [step][sibling][load]. The siblings are a warp's threads, or without interleaving just one."""

    seating: Seating
    sources: Array  # for each slot, its place in the bundles' indices, or their number for padding
    columns: Array  # for each slot, less its box's base; -1 for padding
    offsets: Array  # the first step of each set of siblings, and the end
    boxes: Array  # for each seat. TOTAL: its target. BITMAP: twice the index of its first, plus 1 if it ends a sum
    bases: Array | None  # for each seat
    marks: Array | None  # BITMAP: for each [step][sibling], a bit for each slot within a box that ends a row
    targets: Array | None  # BITMAP: one for each sum
    pieces: Array  # for each piece of a split row: that row, its first piece, its number of pieces, its counter
    split_rows: int


def arrange(
    bundles: Bundles, rows: Rows, part: Part, plan: "BoxesPlan", first_piece: int, first_counter: int
) -> Arrangement:
    device, scheme = namespace(bundles.indices), part.scheme(plan.geometry)
    xp = _library_for(rows, part, plan, device)
    names, starts, lengths = (moved(array, xp) for array in rows)
    if part.sort:  # rows that take equally many steps keep their order, and so their locality
        order = xp.argsort(-lengths // (scheme.team * part.load), kind="stable")
        names, starts, lengths = names[order], starts[order], lengths[order]
    # An empty row takes one place in the stream, so that some box owns it and writes its zeros.
    stream = offsets_of(xp.maximum(lengths, 1))
    seating = seating_of(stream, part, plan.geometry)
    begins, ends = seating.boxes[:-1], seating.boxes[1:]
    seat_count = seating.passes * plan.geometry.threads_in("block") // scheme.team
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
        targets, pieces, split_rows = _targets(owner, names, first_piece, first_counter)
        first, sizes = xp.searchsorted(sum_ends, begins, side="right"), ends - begins
        closes = sum_ends[xp.searchsorted(sum_ends, ends)] == ends
        if scheme.multirow:
            boxes = by_seat(2 * first + closes)
        else:
            boxes, targets, row = by_seat(xp.where(closes, targets[first], NO_TARGET), NO_TARGET), None, owner[first]
            begins, sizes = begins - stream[row] + starts[row], xp.minimum(sizes, lengths[row])

    begins, sizes = by_seat(begins), by_seat(sizes)
    offsets = _step_offsets(sizes, scheme.team, part.load, plan)
    seated = moved(xp.stack([begins, begins + sizes]), device)
    seat, place, end = _slots(moved(offsets, device), seated, part, plan)
    real, marks = place < end, None
    if scheme.multirow:
        place, real, marks = _in_rows(place, end, *(moved(each, device) for each in (stream, starts, lengths)))
    sources = device.where(real, place, len(bundles.indices))
    columns, bases = _at(bundles.indices, sources), None
    if plan.relative and not scheme.multirow:
        bases = _at(bundles.indices, seated[0])
        columns, bases = columns - bases[seat], moved(bases[:taken], xp).astype(np.int64)
    columns = device.where(real, columns, -1)
    return Arrangement(seating, sources, columns, offsets, boxes[:taken], bases, marks, targets, pieces, split_rows)


def _library_for(rows: Rows, part: Part, plan: "BoxesPlan", device: ModuleType) -> ModuleType:
    if namespace(rows.lengths) is not np or len(rows.lengths) > FEW:
        return device
    sliced = plan.geometry.threads_in(part.cuts[-1].level) if part.scheme(plan.geometry).sliced else 1
    smallest = min((cut.size for cut in part.cuts if cut.partition != "rows"), default=2**31)
    return device if int(rows.lengths.sum()) * sliced // smallest > FEW else np


def _sum_ends(stream: Array, seating: Seating, joined_seats: int) -> Array:
    """A sum ends with its row, or with the last of the boxes that a scan joins."""
    group = seating.seats // joined_seats
    return distinct(namespace(stream).concatenate([stream[1:], seating.boxes[1:-1][group[1:] != group[:-1]]]))


def _targets(owner: Array, names: Array, first_piece: int, first_counter: int) -> tuple[Array, Array, int]:
    """Where each sum goes, given the (rising) index in `names` that it belongs to; the pieces; the split rows."""
    xp = namespace(owner)
    if len(owner) == len(names):
        return names, xp.zeros((0, 4), np.int64), 0
    sums = xp.diff(xp.searchsorted(owner, xp.arange(len(names) + 1)))
    split = xp.flatnonzero(sums > 1)
    piece_offsets = offsets_of(sums[split])
    columns = [names[split], first_piece + piece_offsets[:-1], sums[split], first_counter + xp.arange(len(split))]
    pieces = xp.stack(columns, axis=1)[owners_of(piece_offsets)]
    targets = names[owner]
    targets[sums[owner] > 1] = PIECE + first_piece + xp.arange(len(pieces))
    return targets, pieces, len(split)


def _step_offsets(sizes: Array, team: int, load: int, plan: "BoxesPlan") -> Array:
    """Siblings are padded to the longest of them, and all alike if that stays within the cap on growth."""
    xp, siblings = namespace(sizes), plan.siblings
    steps = -(-sizes // (team * load))
    steps = steps.reshape(-1, siblings // team).max(axis=1) if team < siblings else steps.repeat(team // siblings)
    longest, last_block = int(steps.max()), plan.geometry.threads_in("block") // siblings
    if longest * (len(steps) - last_block) <= plan.growth * int(steps.sum()):
        return xp.arange(len(steps) + 1) * longest
    return offsets_of(steps)


def _slots(offsets: Array, seated: Array, part: Part, plan: "BoxesPlan") -> tuple[Array, Array, Array]:
    """For each slot its seat, its place, and its box's end, given where each seat's box begins and ends.

    A team's threads take turns, so that together they gather neighbouring rows of B.
    """
    xp, team = namespace(offsets), part.scheme(plan.geometry).team
    group, step = (each[:, None, None] for each in ranks(offsets))
    seat = group * plan.siblings + xp.arange(plan.siblings)[:, None] if plan.siblings > 1 else group
    turns = step * (part.load * team) + xp.arange(0, part.load * team, team)
    if team > 1:
        seat, member = xp.divmod(seat, team)
        turns = turns + member
    begin, end = seated.take(seat, axis=1)
    return seat, begin + turns, end


def _in_rows(place: Array, end: Array, stream: Array, starts: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """For slots that hold places of the stream: their places in the indices, which of them are real, and the marks."""
    xp = namespace(place)
    row = xp.searchsorted(stream[1:-1], place, side="right") if len(lengths) > 1 else xp.zeros_like(place)
    along, length = place - stream[row], lengths[row]
    marked = (along + 1 >= length) & (place + 1 < end)
    marks = (marked.astype(np.uint8) << xp.arange(place.shape[-1], dtype=np.uint8)).sum(axis=-1, dtype=np.uint8)
    return starts[row] + along, (place < end) & (length > 0), marks


def _at(indices: Array, places: Array) -> Array:
    """Any index will do for a place past the end."""
    xp = namespace(indices)
    return indices.take(xp.minimum(places, len(indices) - 1)) if len(indices) else xp.zeros(places.shape, np.int32)
