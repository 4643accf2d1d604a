"""The inverse of the encoder. It reads the buffer as the kernel does."""

import numpy as np
from numpy.typing import DTypeLike

from gsparse.core.xp import Array, counts_to_offsets, expand_offsets, namespace
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.boxes.arrangement import NO_TARGET, PIECE
from gsparse.ops.spmm.boxes.encoding import UNIT, BoxesEncoding, Section, Sequence, in_loads, index_type
from gsparse.ops.spmm.boxes.parts import Part


def decode(encoding: BoxesEncoding) -> Csr:
    xp, plan, precision = namespace(encoding.data), encoding.plan, encoding.precision
    sections = zip(plan.parts, encoding.sections, strict=True)
    entries = [_entries(encoding, part, section) for part, section in sections if section.blocks]
    nothing = xp.zeros(0, np.int64), xp.zeros(0, np.int64), xp.zeros((0, plan.bundle), f"u{precision.itemsize}")
    bundles, columns, bits = map(xp.concatenate, zip(nothing, *entries, strict=True))
    entry, member = xp.nonzero((bits != bits.dtype.type(np.iinfo(bits.dtype).max)) | (plan.bundle == 1))
    rows, columns = bundles[entry] * plan.bundle + member, columns[entry].astype(np.int32)
    if encoding.members:
        rows = _array(encoding, encoding.members)[rows].astype(np.int64)
    order = xp.argsort(rows << 31 | columns)
    indptr = xp.searchsorted(rows[order], xp.arange(encoding.shape[0] + 1))
    values = bits[entry, member][order].view(precision.storage)
    return Csr(encoding.shape, indptr, columns[order], values, precision)


def _entries(encoding: BoxesEncoding, part: Part, section: Section) -> tuple[Array, Array, Array]:
    """The bundle, column and values of each of a part's real slots."""
    xp, plan = namespace(encoding.data), encoding.plan
    scheme, index = part.scheme(plan.geometry), index_type(plan, encoding.shape[1])

    def numbers(sequence: Sequence, count: int) -> Array:
        return sequence.formula.values(count, encoding.data[sequence.table * UNIT :])

    groups = section.passes * plan.geometry.threads_in("block") // plan.siblings
    offsets = numbers(section.offsets, groups + 1)
    skipped = int(offsets[0]) * plan.siblings  # the steps of all threads of earlier parts
    thread = expand_offsets(offsets - offsets[0])[:, None] * plan.siblings + xp.arange(plan.siblings)
    walked = xp.argsort(thread.ravel(), kind="stable")  # thread by thread, in the order of their steps
    seat = (thread.ravel()[walked] // scheme.team).repeat(part.load)

    def slots(start: int, dtype: DTypeLike, each: int) -> Array:
        items = xp.empty((*thread.shape, part.load * each), dtype)
        stored = in_loads(items, items.itemsize)
        stored[...] = _array(encoding, start, dtype)[skipped * part.load * each :][: items.size].reshape(stored.shape)
        return items.reshape(-1, part.load * each)[walked].reshape(-1, each)

    columns = slots(section.columns, index, 1)[:, 0].astype(np.int64)
    real = xp.flatnonzero(columns != np.iinfo(index).max)
    boxes, columns = numbers(section.boxes, section.seats), columns[real]
    if scheme.multirow:
        marks = _array(encoding, section.marks, np.uint8)[walked, None] >> xp.arange(part.load) & 1
        closed = counts_to_offsets(marks.ravel())
        sums = boxes[seat[real]] // 2 + closed[real] - closed[xp.searchsorted(seat, seat[real])]
        targets = numbers(section.extra, int(sums.max()) + 1)[sums] if len(sums) else sums
    else:
        closing = xp.flatnonzero(boxes != NO_TARGET)
        targets = boxes[closing[xp.searchsorted(closing, seat[real])]]
        columns += numbers(section.extra, section.seats)[seat[real]]
    split = targets >= PIECE
    targets[split] = _array(encoding, encoding.piece_table)[4 * (targets[split] - PIECE)]
    return targets, columns, slots(section.values, f"u{encoding.precision.itemsize}", plan.bundle)[real]


def _array(encoding: BoxesEncoding, start: int, dtype: DTypeLike = np.uint32) -> Array:
    return encoding.data[start * UNIT :].view(dtype)
