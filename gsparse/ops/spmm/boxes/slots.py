"""Gives every nonzero its slot. Slots are an array [step][sibling][load], which several parts can share."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gsparse.core.xp import Array, move_to, namespace
from gsparse.matrices.workspace import Workspace
from gsparse.ops.spmm.boxes.arrangement import Arrangement
from gsparse.ops.spmm.boxes.limits import check_slots

if TYPE_CHECKING:
    from gsparse.ops.spmm.boxes.plan import BoxesPlan


class SlotSlab(NamedTuple):
    steps: slice
    sources: Array  # each slot's place in the indices, or their number for padding
    columns: Array  # less the base of its box; -1 for padding
    marks: Array | None  # BITMAP: for each [step][sibling], a bit for each slot within a box that ends a row


class Slots:
    """The slots of one BITMAP part, or of TOTAL parts with the same load.

    A team's threads take turns, so that together they gather neighbouring rows of B.
    """

    def __init__(self, parts: Sequence[Arrangement], plan: "BoxesPlan", workspace: Workspace) -> None:
        xp, self._plan, self._workspace = workspace.xp, plan, workspace
        self.load, self.multirow = parts[0].part.load, parts[0].targets is not None
        *self.first_steps, self.steps = accumulate((int(each.offsets[-1]) for each in parts), initial=0)
        check_slots(self.steps * plan.siblings * self.load, plan.bundle, xp)
        *self._first_seats, _ = accumulate((each.spans.shape[1] for each in parts), initial=0)
        described = zip(parts, self.first_steps, self._first_seats, strict=True)
        self._groups = _joined([move_to(_groups(*each, plan), xp) for each in described])
        self._spans = _joined([move_to(each.spans, xp) for each in parts])
        rows = parts[0].rows
        self._rows = rows and [move_to(each, xp) for each in (parts[0].stream, rows.starts, rows.lengths)]

    def bases(self, part: int, seats: int, indices: Array) -> Array:
        """The first column of each of a part's boxes, from which relative columns count."""
        return _at(indices, self._spans[0, self._first_seats[part] :][:seats].astype(np.int64)).astype(np.int64)

    def slabs(self, indices: Array) -> Iterator[SlotSlab]:
        slot_bytes = 32 + 48 / self.load + 8 * self._plan.bundle + 32 * self.multirow
        for steps in self._workspace.ranges(self.steps, self._plan.siblings * self.load * slot_bytes):
            yield self._slab(steps, indices)

    def _slab(self, steps: slice, indices: Array) -> SlotSlab:
        xp = self._workspace.xp
        step = xp.arange(steps.start, steps.stop)
        group = xp.searchsorted(self._groups[0], step, side="right") - 1
        first_step, thread, team = self._groups.take(group[:, None, None], axis=1)
        seat, member = xp.divmod(thread + xp.arange(self._plan.siblings)[:, None], team)
        begin, end = self._spans.take(seat, axis=1).astype(np.int64)
        place = begin + member + ((step[:, None, None] - first_step) * self.load + xp.arange(self.load)) * team
        real, marks = place < end, None
        if self._rows:
            place, real, marks = _in_rows(place, end, *self._rows)

        sources = xp.where(real, place, len(indices))
        columns = _at(indices, sources)
        if self._plan.relative:
            columns -= _at(indices, begin)
        return SlotSlab(steps, sources, xp.where(real, columns, -1), marks)


def _groups(arranged: Arrangement, first_step: int, first_seat: int, plan: "BoxesPlan") -> Array:
    """For each set of siblings that has any steps: its first step, its first thread, and the size of its teams."""
    xp, team = namespace(arranged.offsets), arranged.part.scheme(plan.geometry).team
    busy = xp.flatnonzero(arranged.offsets[1:] != arranged.offsets[:-1])
    threads = busy * plan.siblings + first_seat * team
    return xp.stack([arranged.offsets[busy] + first_step, threads, xp.full(len(busy), team)])


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else namespace(arrays[0]).concatenate(arrays, axis=1)


def _in_rows(place: Array, end: Array, stream: Array, starts: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """For slots that hold places of the stream: their places in the indices, which of them are real, and the marks."""
    xp = namespace(place)
    row = xp.searchsorted(stream[:-1], place, side="right") - 1
    along, length = place - stream[row], lengths[row]
    marked = (along + 1 >= length) & (place + 1 < end)
    marks = (marked.astype(np.uint8) << xp.arange(place.shape[-1], dtype=np.uint8)).sum(axis=-1, dtype=np.uint8)
    return starts[row] + along, (place < end) & (length > 0), marks


def _at(indices: Array, places: Array) -> Array:
    """Any index will do for a place past the end."""
    xp = namespace(indices)
    return indices.take(xp.minimum(places, len(indices) - 1)) if len(indices) else xp.zeros(places.shape, np.int32)
