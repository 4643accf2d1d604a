"""Packs the dense fragments, and behind them the boxes of the other nonzeros, into one buffer of bytes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gsparse.core.errors import PlanError
from gsparse.core.xp import Array, counts_to_offsets, expand_offsets, move_to, namespace
from gsparse.matrices.csr import Csr
from gsparse.matrices.similarity import similar_order
from gsparse.ops.spmm.base import Encoding
from gsparse.ops.spmm.boxes.plan import BoxesPlan
from gsparse.ops.spmm.split.strips import WIDTH, Selection, Strips, count_fragments, find_remainder, sort_strips

# ---- Assigning fragments to warps


class TaskList(NamedTuple):
    """The fragments that each warp multiplies."""

    strips: np.ndarray  # The strips, in the order in which they are stored.
    offsets: np.ndarray  # The first fragment of each of those strips.
    tasks: np.ndarray  # A `struct Task` for each warp.
    piece_blocks: int  # So many blocks come first, and each have a piece of a strip that is split between blocks.


def assign_fragments(lengths: np.ndarray, depth: int, warps: int) -> TaskList:
    """Give each warp about `depth` fragments: several short strips, or a share of a long one. Drop empty strips.

    There are few strips, so this runs on the host.
    """
    long = np.flatnonzero(lengths > depth)
    long = long[np.argsort(-lengths[long], kind="stable")]  # They start first, and short ones fill the gaps.
    strips = np.concatenate([long, np.flatnonzero((lengths > 0) & (lengths <= depth))])
    offsets = counts_to_offsets(lengths[strips])

    # One block adds all pieces of a strip, so more pieces than the square root of its length would gain nothing.
    pieces = np.minimum(-(-lengths[long] // (depth * warps)), np.ceil(np.sqrt(lengths[long])).astype(np.int64))
    first_warps = counts_to_offsets(pieces * warps)
    strip = expand_offsets(first_warps)
    member, team = np.arange(len(strip)) - first_warps[strip], pieces[strip] * warps
    first, last = (offsets[strip] + lengths[long][strip] * (member + end) // team for end in (0, 1))
    shared = np.stack([first, last, strip, member // warps | pieces[strip] << 16], axis=1)

    # Writing a strip's sums costs about as much as a fragment.
    short = np.arange(len(long), len(strips))
    starts = short[np.unique((offsets[short] + short) // (depth + 1), return_index=True)[1]]
    bounds = offsets[np.append(starts, len(strips))]
    alone = np.stack([bounds[:-1], bounds[1:], starts, np.zeros_like(starts)], axis=1)
    idle = np.zeros((-len(alone) % warps, 4), np.int64)
    tasks = np.concatenate([shared, alone, idle]).astype(np.uint32)
    return TaskList(strips, offsets, tasks, int(pieces[pieces > 1].sum()))


# ---- The encoding

UNIT = 128  # Arrays begin on cache lines.
MAX_VALUES = 2**31 - 1
NONE = 0xFFFF_FFFF  # This stands for no column or no row.
ROW_BYTES, ENTRY_BYTES = 48, 16  # The temporary arrays take this much for each row, and for each value of a slab.


class Sections(NamedTuple):
    """The byte offset of each array. The first seven are parameters of the tensor-core kernel."""

    tasks: int
    ends: int
    rows: int
    heads: int
    columns: int
    values: int
    present: int  # It has a bit for each value that is an entry of A.
    places: int  # For each row of A, it has the row among the sums that the boxes kernel adds.
    rest: int


@dataclass(frozen=True, eq=False)
class SplitEncoding(Encoding):
    height: int
    sections: Sections
    strips: int
    blocks: int
    piece_blocks: int
    rest_layout: Encoding | None  # The boxes encoding without its data, or None if CUDA cores have no work.

    @property
    def rest(self) -> Encoding | None:
        return self.rest_layout and replace(self.rest_layout, data=self.data[self.sections.rest :])

    def decode(self) -> Csr:
        xp, sections = namespace(self.data), self.sections
        slots = xp.flatnonzero(xp.unpackbits(self.data[sections.present : sections.places]))
        fragment, within = xp.divmod(slots, self.height * WIDTH)
        row, column = xp.divmod(xp.asarray(np.argsort(_fragment_slots(self.height), axis=None))[within], WIDTH)
        strip = xp.searchsorted(self._array(sections.ends)[: self.strips].astype(np.int64), fragment, side="right")
        rows = self._array(sections.rows)[strip * self.height + row].astype(np.int64)
        columns = self._array(sections.columns)[fragment * WIDTH + column].astype(np.int32)
        values = self._array(sections.values, self.precision.storage)[slots]
        if self.rest:
            rest = self.rest.decode()
            both = (rows, expand_offsets(rest.indptr)), (columns, rest.indices), (values, rest.values)
            rows, columns, values = map(xp.concatenate, both)
        order = xp.argsort(rows << 31 | columns)
        indptr = xp.searchsorted(rows[order], xp.arange(self.shape[0] + 1))
        return Csr(self.shape, indptr, columns[order], values[order], self.precision)

    def _array(self, start: int, dtype: DTypeLike = np.uint32) -> Array:
        return self.data[start : self.sections.rest].view(dtype)


def make_encoder(
    matrix: Csr, selection: Selection, rest_plan: BoxesPlan | None, depth: int, warps: int, stages: int
) -> Callable[[Array], Encoding]:
    """Lay out the matrix's pattern once, and return a function that encodes any values in it."""
    workspace, height, shape, precision = matrix.workspace, selection.height, matrix.shape, matrix.precision
    xp, (fragments, dense_nnz) = workspace.xp, count_fragments(matrix, selection)
    encode_rest, left = None, None
    if rest_plan and dense_nnz < matrix.nnz:
        sparse, left = find_remainder(matrix, selection)
        encode_rest = rest_plan.encoder(sparse)

    # Without a second kernel, a strip with no nonzeros needs a fragment too, so that some warp writes its zeros.
    lengths = np.maximum(fragments, encode_rest is None)
    count = int(lengths.sum()) * height * WIDTH
    if count > MAX_VALUES:
        raise PlanError(f"its fragments would hold more than {MAX_VALUES:,} values, zeros included")
    schedule = assign_fragments(lengths, depth, warps)
    first_positions = np.zeros(len(lengths), np.int64)
    first_positions[schedule.strips] = schedule.offsets[:-1] * WIDTH
    rows, places = _strip_rows(matrix, selection, schedule.strips, encode_rest is not None)
    columns, present, slots = _lay_out_fragments(matrix, selection, first_positions, count)

    ends = schedule.offsets[1:].astype(np.uint32)
    first_fragments = np.minimum(schedule.tasks[:, :1] + np.arange(stages), schedule.offsets[-1] - 1)
    heads = columns.reshape(len(columns) // WIDTH, WIDTH)[xp.asarray(first_fragments)]
    before = [*map(_padded_bytes, (xp.asarray(schedule.tasks), xp.asarray(ends), rows, heads, columns))]
    after = [_padded_bytes(present), _padded_bytes(places)]
    sections = Sections(0, *accumulate([*map(len, before), 2 * count, *map(len, after)]))
    layout = height, sections, len(schedule.strips), len(schedule.tasks) // warps, schedule.piece_blocks

    def encode(values: Array) -> Encoding:
        rest = encode_rest(values[left]) if encode_rest else None
        data = xp.zeros(sections.rest + (len(rest.data) if rest else 0), np.uint8)
        stored = data[sections.values : sections.rest].view(np.uint16)
        for some in workspace.ranges(len(values), ENTRY_BYTES):
            stored[slots[some]] = move_to(values[some].view(np.uint16), xp)
        # These come last, since the values that are left to CUDA cores have landed just past the fragments.
        starts = (*sections[: len(before)], sections.present, sections.places, sections.rest)
        for start, array in zip(starts, [*before, *after, rest.data if rest else data[:0]], strict=True):
            data[start : start + len(array)] = array
        return SplitEncoding(shape, precision, data, *layout, rest and replace(rest, data=None))

    return encode


def _strip_rows(matrix: Csr, selection: Selection, strips: np.ndarray, has_rest: bool) -> tuple[Array, Array]:
    """Return the rows of these strips and, if another kernel follows, the position of each row of A among them."""
    count = matrix.shape[0]
    xp = matrix.workspace.library_for(count * ROW_BYTES)
    order = xp.full(count + -count % selection.height, NONE, np.uint32)
    order[:count] = move_to(similar_order(matrix), xp) if selection.similar else xp.arange(count)
    rows = order.reshape(len(order) // selection.height, selection.height)[xp.asarray(strips)].ravel()
    places = xp.full(count if has_rest else 0, NONE, np.uint32)
    if has_rest:
        real = xp.flatnonzero(rows != NONE)
        places[rows[real].astype(np.int64)] = real.astype(np.uint32)
    return move_to(rows, matrix.workspace.xp), move_to(places, matrix.workspace.xp)


def _lay_out_fragments(
    matrix: Csr, selection: Selection, first_positions: np.ndarray, count: int
) -> tuple[Array, Array, Array]:
    """Return the fragments' columns, a bit for each of their `count` values that is an entry, and each entry's slot.

    The slot of an entry that is left to CUDA cores is `count`.
    """
    device, height = matrix.workspace.xp, selection.height
    columns, present = device.full(count // height, NONE, np.uint32), device.zeros(count // 32, np.uint32)
    slots = device.full(matrix.nnz, count, np.int32)

    def place(strips: Strips) -> None:
        slab, xp, strip_offsets = strips.slab, strips.slab.xp, strips.usage.strip_offsets
        dense = strips.usage.dense(selection.threshold)
        ranks = counts_to_offsets(dense)
        shifts = xp.asarray(first_positions[strips.numbers]) - ranks[strip_offsets[:-1]]
        positions = (ranks[:-1] + shifts[expand_offsets(strip_offsets)]).astype(np.int32)
        used = slab.columns[strips.order[strips.pair_offsets[:-1][dense]]].astype(np.uint32)
        columns[move_to(positions[dense], device)] = move_to(used, device)
        del ranks, used

        pair = expand_offsets(strips.pair_offsets)
        kept = xp.flatnonzero(dense[pair])
        positions, kept = positions[pair[kept]], strips.order[kept]
        del pair
        within = xp.asarray(_fragment_slots(height).astype(np.int32)).take(
            slab.owners[kept] % height * WIDTH + positions % WIDTH
        )
        own = move_to(positions // WIDTH * (height * WIDTH) + within, device)
        slots[move_to(slab.entries()[kept], device)] = own
        if len(own):  # The first value of each byte has its highest bit.
            device.add.at(present, own // 32, device.left_shift(np.uint32(1), ((own ^ 7) % 32).astype(np.uint32)))

    for strips in sort_strips(matrix, height, selection.similar):
        place(strips)
        del strips
    return columns, present, slots


def _fragment_slots(height: int) -> np.ndarray:
    """Return the slot of each row and column of a fragment, in mma's order: [16 rows][lane][register][half]."""
    row, column = np.indices((height, WIDTH))
    lane, register = row % 8 * 4 + column % 8 // 2, row % 16 // 8 + column // 8 * 2
    return ((row // 16 * 32 + lane) * 4 + register) * 2 + column % 2


def _padded_bytes(array: Array) -> Array:
    """Return the array's bytes, padded to whole cache lines."""
    xp, padding = namespace(array), -array.nbytes % UNIT
    flat = array.ravel().view(np.uint8)
    return xp.concatenate([flat, xp.zeros(padding, np.uint8)]) if padding else flat
