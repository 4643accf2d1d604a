"""Packs a plan's parts into one buffer of bytes: first all that the pattern decides, then the values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gsparse.kernels.boxes.arrangement import FEW, Arrangement, Rows, arrange
from gsparse.kernels.boxes.bundles import Bundles, bundle_lengths, bundles_of
from gsparse.kernels.boxes.limits import check_counts
from gsparse.kernels.boxes.sequences import KINKS, Formula, fitted
from gsparse.kernels.boxes.slots import slots_of
from gsparse.kernels.family import Encoding
from gsparse.matrices.csr import Csr
from gsparse.runtime.device import address_of
from gsparse.xp import Array, moved, namespace

if TYPE_CHECKING:
    from gsparse.kernels.boxes.plan import BoxesPlan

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
        from gsparse.kernels.boxes.decoding import decode  # which imports this module

        return decode(self)


def index_type(plan: "BoxesPlan", cols: int) -> np.dtype:
    """The type of column indices. Its largest value marks padding."""
    fits = 0xFFFF if plan.relative else cols if plan.narrow else 0xFFFF_FFFF
    return np.min_scalar_type(fits)


def in_loads(items: Array, itemsize: int) -> Array:
    """Turns [step][sibling][item] into [step][load][sibling][item], so that siblings' loads of 16 bytes adjoin."""
    steps, siblings, count = items.shape
    per_load = min(count, WIDEST_LOAD // itemsize)
    return items.reshape(steps, siblings, count // per_load, per_load).swapaxes(1, 2)


def encoder(matrix: Csr, plan: "BoxesPlan") -> Callable[[Array], Encoding]:
    xp, itemsize = matrix.xp, matrix.precision.itemsize
    bundles, index = bundles_of(matrix, plan.bundle, plan.similar), index_type(plan, matrix.shape[1])
    fixed, sources = _Buffer(xp, UNIT, 0), _Buffer(xp, UNIT // itemsize, matrix.nnz, np.int32)
    fixed.add(np.zeros(1, np.uint8))
    arranged, pieces, split_rows = {}, 0, 0
    for number, (part, rows) in enumerate(zip(plan.parts, _rows_of_parts(matrix, bundles, plan), strict=True)):
        if len(rows.names):
            arranged[number] = arrange(rows, part, plan, xp, pieces, split_rows)
            pieces, split_rows = pieces + len(arranged[number].pieces), split_rows + arranged[number].split_rows
    check_counts(sum(each.seating.passes for each in arranged.values()) * plan.block_size, pieces)

    def sharing(number: int) -> tuple[int, int]:
        """Parts share their arrays of slots where they can, as each array costs a GPU dozens of launches."""
        return plan.parts[number].load, -1 if arranged[number].targets is None else number

    sections = [Section()] * len(plan.parts)
    for (load, _), group in groupby(arranged, sharing):
        numbers = list(group)
        slots = slots_of([arranged[number] for number in numbers], bundles.indices, plan)
        nonzeros = slots.sources if bundles.sources is None else bundles.sources[slots.sources]
        nonzeros = nonzeros.reshape(*slots.sources.shape[:2], load * plan.bundle)
        shared = Section(
            columns=fixed.add(in_loads(slots.columns, index.itemsize).astype(index, order="C")),
            values=sources.add(in_loads(nonzeros, itemsize).astype(np.int32, order="C")),
            marks=fixed.add(slots.marks),
        )
        for place, number in enumerate(numbers):
            bases = slots.bases and slots.bases[place]
            sections[number] = _section(shared, arranged[number], slots.first_steps[place], bases, fixed, plan)
    tables = [moved(each.pieces, xp) for each in arranged.values() if each.split_rows]
    piece_table = fixed.add(xp.concatenate(tables).astype(np.uint32) if pieces else None)
    members = fixed.add(_members(bundles, plan.bundle))
    placed = tuple(section._replace(values=fixed.units + section.values) for section in sections)
    pattern, places = fixed.joined(), sources.joined()

    def encode(values: Array) -> Encoding:
        bits = values.view(f"u{itemsize}")
        absent = np.iinfo(bits.dtype).max if plan.bundle > 1 else 0  # a NaN that arithmetic never gives
        if absent:
            bits = xp.minimum(bits, bits.dtype.type(absent - 1))
        stored = xp.concatenate([bits, xp.full(1, absent, bits.dtype)])[places]
        data = xp.concatenate([pattern, stored.view(np.uint8)])
        layout = plan, placed, members, piece_table, pieces, split_rows
        return BoxesEncoding(matrix.shape, matrix.precision, data, *layout)

    return encode


class _Buffer:
    """Arrays end to end, each padded to whole units of so many items."""

    def __init__(self, xp: ModuleType, unit: int, filler: int, dtype: type = np.uint8) -> None:
        self.units = 0
        self._xp, self._unit, self._filler, self._dtype = xp, unit, filler, dtype
        self._arrays: list[tuple[int, Array]] = []

    def add(self, array: Array | None) -> int:
        if array is None:
            return 0
        start, items = self.units, array.ravel().view(self._dtype)
        self._arrays.append((start * self._unit, items))
        self.units += -(-len(items) // self._unit)
        return start

    def joined(self) -> Array:
        """It takes the arrays with it, so that an encoder holds no second copy."""
        arrays, self._arrays = self._arrays, []
        whole: Array = self._xp.full(self.units * self._unit, self._filler, self._dtype)
        for xp, group in groupby(arrays, lambda each: namespace(each[1])):
            run = list(group)  # one copy takes all neighbours that lie on the host
            first, end = run[0][0], run[-1][0] + len(run[-1][1])
            joined = whole[first:end] if xp is self._xp else np.full(end - first, self._filler, self._dtype)
            for start, items in run:
                joined[start - first : start - first + len(items)] = items
            if xp is not self._xp:
                whole[first:end] = self._xp.asarray(joined)
        return whole


def _rows_of_parts(matrix: Csr, bundles: Bundles, plan: "BoxesPlan") -> Iterator[Rows]:
    xp = matrix.xp if len(bundles.starts) > 4 * FEW else np
    lengths, starts = moved(bundle_lengths(matrix, plan.bundle, plan.similar), xp), moved(bundles.starts, xp)
    names = moved(bundles.members, xp) if plan.similar and plan.bundle == 1 else None
    free = xp.ones(len(lengths), bool)
    for part in plan.parts:
        mine = free.copy() if part.longest is None else free & (lengths <= part.longest)
        if part.until is not None:
            mine[-(-part.until // plan.bundle) :] = False
        free ^= mine
        taken = xp.flatnonzero(mine)
        rows = Rows(taken if names is None else names[taken], starts[taken], lengths[taken])
        yield rows if len(taken) > FEW else Rows(*(moved(each, np) for each in rows))


def _section(
    shared: Section, arranged: Arrangement, first_step: int, bases: Array | None, fixed: _Buffer, plan: "BoxesPlan"
) -> Section:
    def sequence(numbers: Array | None, kinks: int = 0) -> Sequence:
        if numbers is None:
            return Sequence()
        formula, table = fitted(numbers, plan.arithmetic, kinks)
        return Sequence(formula, fixed.add(table))

    passes, first_passes = arranged.seating.passes, arranged.seating.first_passes
    return shared._replace(
        blocks=passes if first_passes is None else len(first_passes) - 1,
        passes=passes,
        first_passes=fixed.add(None if first_passes is None else first_passes.astype(np.uint32)),
        seats=len(arranged.boxes),
        offsets=sequence(arranged.offsets + first_step, KINKS),
        boxes=sequence(arranged.boxes),
        extra=sequence(bases if arranged.targets is None else arranged.targets),
    )


def _members(bundles: Bundles, size: int) -> Array | None:
    """The rows of each bundle. The last is filled up with rows past the end."""
    if bundles.members is None or size == 1:
        return None
    xp, rows = namespace(bundles.members), len(bundles.members)
    return xp.concatenate([bundles.members, xp.full(-rows % size, rows)]).astype(np.uint32)
