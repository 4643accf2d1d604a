"""Gives every nonzero its slot. Slots are an array [step][sibling][load], which several parts can share."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gsparse.kernels.boxes.arrangement import Arrangement
from gsparse.kernels.boxes.limits import check_slots
from gsparse.xp import Array, moved, namespace

if TYPE_CHECKING:
    from gsparse.kernels.boxes.plan import BoxesPlan


class Slots(NamedTuple):
    first_steps: list[int]  # of each part
    sources: Array  # each slot's place in the indices, or their number for padding
    columns: Array  # less the base of its box; -1 for padding
    bases: list[Array] | None  # for each part and seat, if columns are relative
    marks: Array | None  # BITMAP: for each [step][sibling], a bit for each slot within a box that ends a row


def slots_of(parts: Sequence[Arrangement], indices: Array, plan: "BoxesPlan") -> Slots:
    """For one BITMAP part, or for TOTAL parts with the same load. A team's threads take turns, so that together they
    gather neighbouring rows of B."""
    xp, load = namespace(indices), parts[0].part.load
    *first_steps, steps = accumulate((int(each.offsets[-1]) for each in parts), initial=0)
    check_slots(steps * plan.siblings * load, plan.bundle, xp)
    *first_seats, _ = accumulate((each.spans.shape[1] for each in parts), initial=0)
    described = zip(parts, first_steps, first_seats, strict=True)
    groups = xp.concatenate([moved(_groups(*each, plan), xp) for each in described], axis=1)
    spans = xp.concatenate([moved(each.spans, xp) for each in parts], axis=1)

    step = xp.arange(steps)
    group = xp.searchsorted(groups[0], step, side="right") - 1
    first_step, thread, team = groups.take(group[:, None, None], axis=1)
    seat, member = xp.divmod(thread + xp.arange(plan.siblings)[:, None], team)
    begin, end = spans.take(seat, axis=1)
    place = begin + member + ((step[:, None, None] - first_step) * load + xp.arange(load)) * team
    real, marks, bases = place < end, None, None
    if parts[0].targets is not None:
        place, real, marks = _in_rows(place, end, parts[0])

    sources = xp.where(real, place, len(indices))
    columns = _at(indices, sources)
    if plan.relative:
        first_columns = _at(indices, spans[0])
        columns -= first_columns[seat]
        bases = [
            first_columns[first:][: len(each.boxes)].astype(np.int64)
            for each, first in zip(parts, first_seats, strict=True)
        ]
    return Slots(first_steps, sources, xp.where(real, columns, -1), bases, marks)


def _groups(arranged: Arrangement, first_step: int, first_seat: int, plan: "BoxesPlan") -> Array:
    """For each set of siblings: its first step, its first thread, and the size of its teams."""
    xp, team = namespace(arranged.offsets), arranged.part.scheme(plan.geometry).team
    count, first_thread = len(arranged.offsets) - 1, first_seat * team
    threads = xp.arange(first_thread, first_thread + count * plan.siblings, plan.siblings)
    return xp.stack([arranged.offsets[:-1] + first_step, threads, xp.full(count, team)])


def _in_rows(place: Array, end: Array, arranged: Arrangement) -> tuple[Array, Array, Array]:
    """For slots that hold places of the stream: their places in the indices, which of them are real, and the marks."""
    xp = namespace(place)
    stream, starts, lengths = (moved(each, xp) for each in (arranged.stream, *arranged.rows[1:]))
    row = xp.searchsorted(stream[:-1], place, side="right") - 1
    along, length = place - stream[row], lengths[row]
    marked = (along + 1 >= length) & (place + 1 < end)
    marks = (marked.astype(np.uint8) << xp.arange(place.shape[-1], dtype=np.uint8)).sum(axis=-1, dtype=np.uint8)
    return starts[row] + along, (place < end) & (length > 0), marks


def _at(indices: Array, places: Array) -> Array:
    """Any index will do for a place past the end."""
    xp = namespace(indices)
    return indices.take(xp.minimum(places, len(indices) - 1)) if len(indices) else xp.zeros(places.shape, np.int32)
