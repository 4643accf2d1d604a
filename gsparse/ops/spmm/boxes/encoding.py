"""Packs a plan's parts into one buffer of bytes: first all that the pattern decides, then the values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gsparse.core.xp import Array, copy_into, move_to, namespace
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.boxes.arrangement import FEW, ROW_BYTES, Arrangement, Rows, arrange
from gsparse.ops.spmm.boxes.bundles import Bundles, bundle_lengths, bundle_starts, bundles_of, members_of, outline_of
from gsparse.ops.spmm.boxes.limits import check_counts
from gsparse.ops.spmm.boxes.sequences import KINKS, Formula, fitted
from gsparse.ops.spmm.boxes.slots import Slots
from gsparse.ops.spmm.family import Encoding
from gsparse.runtime.device import address_of

if TYPE_CHECKING:
    from gsparse.ops.spmm.boxes.plan import BoxesPlan

UNIT = 128  # arrays begin on cache lines, and are found by their offset in these. Offset 0 stands for no array
WIDEST_LOAD = 16


class Sequence(NamedTuple):
    formula: Formula = Formula()
    table: int = 0


class Section(NamedTuple):
    """Where a part's arrays lie: most of `struct Part`."""

    blocks: int = 0
    passes: int = 0
    columns: int = 0
    values: int = 0
    marks: int = 0
    first_passes: int = 0
    seats: int = 0
    offsets: Sequence = Sequence()
    boxes: Sequence = Sequence()
    extra: Sequence = Sequence()  # BITMAP: the targets. TOTAL: the bases of relative columns


@dataclass(frozen=True, eq=False)
class BoxesEncoding(Encoding):
    plan: "BoxesPlan"
    sections: tuple[Section, ...]  # one for each part
    members: int
    piece_table: int
    pieces: int
    split_rows: int

    def address(self, offset: int) -> int:
        return offset and address_of(self.data) + offset * UNIT

    def decode(self) -> Csr:
        from gsparse.ops.spmm.boxes.decoding import decode  # which imports this module

        return decode(self)


def index_type(plan: "BoxesPlan", cols: int) -> np.dtype:
    """The type of column indices. Its largest value marks padding."""
    fits = 0xFFFF if plan.relative else cols if plan.narrow else 0xFFFF_FFFF
    return np.min_scalar_type(fits)


def least_bytes(plan: "BoxesPlan", matrix: Csr) -> int:
    """The columns and values without padding. Columns count as relative where a neighbouring plan's could be."""
    outline = outline_of(matrix, plan.bundle, plan.similar)
    index_bytes = min(index_type(plan, matrix.shape[1]).itemsize, 2 if outline.widest_span < 0xFFFF else 4)
    return outline.gathers * (index_bytes + plan.bundle * matrix.precision.itemsize)


def in_loads(items: Array, itemsize: int) -> Array:
    """Turns [step][sibling][item] into [step][load][sibling][item], so that siblings' loads of 16 bytes adjoin."""
    steps, siblings, count = items.shape
    per_load = min(count, WIDEST_LOAD // itemsize)
    return items.reshape(steps, siblings, count // per_load, per_load).swapaxes(1, 2)


def encoder(matrix: Csr, plan: "BoxesPlan") -> Callable[[Array], Encoding]:
    workspace, shape, precision, nnz = matrix.workspace, matrix.shape, matrix.precision, matrix.nnz
    xp, word = workspace.xp, np.dtype(f"u{precision.itemsize}")
    pattern, places, layout = _laid_out(matrix, plan)
    absent = np.iinfo(word).max if plan.bundle > 1 else 0  # a NaN that arithmetic never gives

    def encode(values: Array) -> Encoding:
        bits = xp.full(nnz + 1, absent, word)
        for some in workspace.ranges(nnz, 2 * word.itemsize):
            own = move_to(values[some].view(word), xp)
            bits[some] = xp.minimum(own, word.type(absent - 1)) if absent else own
            del own
        data = xp.empty(len(pattern) + len(places) * word.itemsize, np.uint8)
        data[: len(pattern)] = pattern
        for some in workspace.ranges(len(places), 8 + word.itemsize):
            bits.take(places[some], out=data[len(pattern) :].view(word)[some])
        return BoxesEncoding(shape, precision, data, plan, *layout)

    return encode


def _laid_out(matrix: Csr, plan: "BoxesPlan") -> tuple[Array, Array, tuple]:
    """The bytes that the pattern decides, the index in the CSR of each stored value, and the encoding's fields."""
    workspace, itemsize, index = matrix.workspace, matrix.precision.itemsize, index_type(plan, matrix.shape[1])
    arranged = _arranged(matrix, plan)
    pieces, split_rows = sum(len(each.pieces) for each in arranged.values()), _split_rows(arranged)
    check_counts(sum(each.passes for each in arranged.values()) * plan.block_size, pieces)
    tables = [move_to(each.pieces.astype(np.uint32), workspace.xp) for each in arranged.values() if each.split_rows]

    def sharing(number: int) -> tuple[int, int]:
        """Parts share their arrays of slots where they can, as each array costs a GPU dozens of launches."""
        return plan.parts[number].load, -1 if arranged[number].targets is None else number

    bundles = cache(lambda: bundles_of(matrix, plan.bundle, plan.similar))  # They are large, so they come late.
    fixed, sources = _Buffer(workspace.xp, UNIT, 0), _Buffer(workspace.xp, UNIT // itemsize, matrix.nnz, np.int32)
    fixed.add(np.zeros(1, np.uint8))
    sections, reserved = [Section()] * len(plan.parts), []
    for numbers in [list(group) for _, group in groupby(arranged, sharing)]:
        slots = Slots([arranged[number] for number in numbers], plan, workspace)
        walks = slots.steps * plan.siblings
        shared = Section(
            columns=fixed.reserve(walks * slots.load * index.itemsize),
            values=sources.reserve(walks * slots.load * plan.bundle),
            marks=fixed.reserve(walks) if slots.multirow else 0,
        )
        reserved.append((slots, shared))
        for place, number in enumerate(numbers):
            bases = slots.bases(place, len(arranged[number].boxes), bundles().indices) if plan.relative else None
            sections[number] = _section(shared, arranged.pop(number), slots.first_steps[place], bases, fixed, plan)
            del bases
    piece_table = fixed.add(workspace.xp.concatenate(tables) if pieces else None)
    members = fixed.add(_members(matrix, plan))
    placed = tuple(section._replace(values=fixed.units + section.values) for section in sections)

    filling = bundles()
    pattern, places = fixed.joined(), sources.joined()
    for slots, shared in reserved:
        columns, marks = pattern[shared.columns * UNIT :].view(index), pattern[shared.marks * UNIT :]
        _fill(slots, filling, columns, places[shared.values * UNIT // itemsize :], marks, itemsize)
    return pattern, places, (placed, members, piece_table, pieces, split_rows)


def _fill(slots: Slots, bundles: Bundles, columns: Array, places: Array, marks: Array, itemsize: int) -> None:
    """Writes the slots to the starts of these three arrays."""

    def write(target: Array, first_step: int, items: Array) -> None:
        start = first_step * (items.size // len(items))
        target[start : start + items.size].reshape(items.shape)[...] = items

    for steps, nonzeros, own_columns, own_marks in slots.slabs(bundles.indices):
        if bundles.sources is not None:
            nonzeros = bundles.sources[nonzeros].reshape(*nonzeros.shape[:2], -1)
        write(columns, steps.start, in_loads(own_columns, columns.itemsize))
        write(places, steps.start, in_loads(nonzeros, itemsize))
        if own_marks is not None:
            write(marks, steps.start, own_marks)
        del nonzeros, own_columns


class _Buffer:
    """Arrays end to end, each padded to whole units of so many items."""

    def __init__(self, xp: ModuleType, unit: int, filler: int, dtype: type = np.uint8) -> None:
        self.units = 0
        self._xp, self._unit, self._filler, self._dtype = xp, unit, filler, dtype
        self._arrays: list[tuple[int, Array | None]] = []

    def add(self, array: Array | None) -> int:
        if array is None:
            return 0
        items = array.ravel().view(self._dtype)
        return self.reserve(len(items), items)

    def reserve(self, count: int, items: Array | None = None) -> int:
        """Returns the first unit of room for so many items. Without `items`, the caller fills it once it is joined."""
        start = self.units
        self._arrays.append((start * self._unit, items))
        self.units += -(-count // self._unit)
        return start

    def joined(self) -> Array:
        """It takes the arrays with it, so that an encoder holds no second copy."""
        arrays, self._arrays = self._arrays, []
        whole: Array = self._xp.full(self.units * self._unit, self._filler, self._dtype)
        for xp, group in groupby(arrays, lambda each: None if each[1] is None else namespace(each[1])):
            if xp is None:
                continue
            run: list[tuple[int, Array]] = list(group)  # one copy takes all neighbours that lie on the host
            first, end = run[0][0], run[-1][0] + len(run[-1][1])
            joined = whole[first:end] if xp is self._xp else np.full(end - first, self._filler, self._dtype)
            for start, items in run:
                joined[start - first : start - first + len(items)] = items
            if xp is not self._xp:
                copy_into(whole[first:end], joined)
        return whole


def _arranged(matrix: Csr, plan: "BoxesPlan") -> dict[int, Arrangement]:
    """The parts that get any rows, by their numbers."""
    arranged: dict[int, Arrangement] = {}
    for number, (part, rows) in enumerate(zip(plan.parts, _rows_of_parts(matrix, plan), strict=True)):
        if len(rows.names):
            pieces = sum(len(each.pieces) for each in arranged.values())
            arranged[number] = arrange(rows, part, plan, matrix.workspace, pieces, _split_rows(arranged))
    return arranged


def _split_rows(arranged: dict[int, Arrangement]) -> int:
    return sum(each.split_rows for each in arranged.values())


def _rows_of_parts(matrix: Csr, plan: "BoxesPlan") -> list[Rows]:
    lengths = bundle_lengths(matrix, plan.bundle, plan.similar)
    xp = matrix.workspace.library_for(len(lengths) * ROW_BYTES) if len(lengths) > 4 * FEW else np
    lengths, starts = move_to(lengths, xp), move_to(bundle_starts(matrix, plan.bundle, plan.similar), xp)
    names = move_to(members_of(matrix, True), xp) if plan.similar and plan.bundle == 1 else None
    free, parts = xp.ones(len(lengths), bool), []
    for part in plan.parts:
        mine = free.copy() if part.longest is None else free & (lengths <= part.longest)
        if part.until is not None:
            mine[-(-part.until // plan.bundle) :] = False
        free ^= mine
        taken = xp.flatnonzero(mine)
        rows = Rows(
            (taken if names is None else names[taken]).astype(np.int32), starts[taken].astype(np.int32), lengths[taken]
        )
        parts.append(rows if len(taken) > FEW else Rows(*(move_to(each, np) for each in rows)))
    return parts


def _section(
    shared: Section, arranged: Arrangement, first_step: int, bases: Array | None, fixed: _Buffer, plan: "BoxesPlan"
) -> Section:
    def sequence(numbers: Array | None, kinks: int = 0) -> Sequence:
        if numbers is None:
            return Sequence()
        formula, table = fitted(numbers, plan.arithmetic, kinks)
        return Sequence(formula, fixed.add(table))

    passes, first_passes = arranged.passes, arranged.first_passes
    return shared._replace(
        blocks=passes if first_passes is None else len(first_passes) - 1,
        passes=passes,
        first_passes=fixed.add(None if first_passes is None else first_passes.astype(np.uint32)),
        seats=len(arranged.boxes),
        offsets=sequence(arranged.offsets + first_step if first_step else arranged.offsets, KINKS),
        boxes=sequence(arranged.boxes),
        extra=sequence(bases if arranged.targets is None else arranged.targets),
    )


def _members(matrix: Csr, plan: "BoxesPlan") -> Array | None:
    """The rows of each bundle. The last is filled up with rows past the end."""
    members = members_of(matrix, plan.similar)
    if members is None or plan.bundle == 1:
        return None
    xp, rows = namespace(members), len(members)
    return xp.concatenate([members, xp.full(-rows % plan.bundle, rows)]).astype(np.uint32)
