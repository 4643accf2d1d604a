"""Packs the dense fragments, and behind them the boxes of the other nonzeros, into one buffer of bytes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gsparse.errors import PlanError
from gsparse.kernels.family import Encoding
from gsparse.kernels.split.strips import WIDTH, Strips, subset
from gsparse.kernels.split.tasks import deal
from gsparse.matrices.csr import Csr
from gsparse.xp import Array, namespace, offsets_of, owners_of, to_host

if TYPE_CHECKING:
    from gsparse.kernels.split.plan import SplitPlan

UNIT = 128  # arrays begin on cache lines
MOST_VALUES = 2**31 - 1
NONE = 0xFFFF_FFFF  # in place of a column or a row


class Sections(NamedTuple):
    """Where each array begins, in bytes. `struct Params` describes the first six."""

    tasks: int
    ends: int
    rows: int
    heads: int
    columns: int
    values: int
    present: int  # a bit for each value that is an entry of A, which only `decode` reads
    places: int  # for each row of A, its row among the sums that the boxes kernel adds
    rest: int


@dataclass(frozen=True, eq=False)
class SplitEncoding(Encoding):
    height: int
    sections: Sections
    strips: int
    blocks: int
    piece_blocks: int
    rest_layout: Encoding | None  # without its bytes. None if nothing is left for CUDA cores

    @property
    def rest(self) -> Encoding | None:
        return self.rest_layout and replace(self.rest_layout, data=self.data[self.sections.rest :])

    def decode(self) -> Csr:
        xp, sections = namespace(self.data), self.sections
        slots = xp.flatnonzero(xp.unpackbits(self.data[sections.present : sections.places]))
        fragment, within = xp.divmod(slots, self.height * WIDTH)
        row, column = xp.divmod(xp.asarray(np.argsort(_slots(self.height), axis=None))[within], WIDTH)
        strip = xp.searchsorted(self._array(sections.ends)[: self.strips].astype(np.int64), fragment, side="right")
        rows = self._array(sections.rows)[strip * self.height + row].astype(np.int64)
        columns = self._array(sections.columns)[fragment * WIDTH + column].astype(np.int32)
        values = self._array(sections.values, self.precision.storage)[slots]
        if self.rest:
            rest = self.rest.decode()
            both = (rows, owners_of(rest.indptr)), (columns, rest.indices), (values, rest.values)
            rows, columns, values = map(xp.concatenate, both)
        order = xp.argsort(rows << 31 | columns)
        indptr = xp.searchsorted(rows[order], xp.arange(self.shape[0] + 1))
        return Csr(self.shape, indptr, columns[order], values[order], self.precision)

    def _array(self, start: int, dtype: DTypeLike = np.uint32) -> Array:
        return self.data[start : self.sections.rest].view(dtype)


def encoder(matrix: Csr, plan: "SplitPlan") -> Callable[[Array], Encoding]:
    xp, height, shape, precision = matrix.xp, plan.height, matrix.shape, matrix.precision
    strips = Strips(matrix, height, plan.similar)
    sparse = strips.sparse_entries(plan.threshold)
    left = xp.flatnonzero(sparse)
    encode_rest = plan.rest.encoder(subset(matrix, sparse)) if plan.rest and len(left) else None

    # Without a second kernel, a strip with no nonzeros needs a fragment too, so that some warp writes its zeros.
    dense = strips.usage.dense(plan.threshold)
    dense_offsets = offsets_of(dense)[strips.usage.strip_offsets]
    lengths = np.maximum(-(-np.diff(to_host(dense_offsets)) // WIDTH), encode_rest is None)
    if lengths.sum() * height * WIDTH > MOST_VALUES:
        raise PlanError(f"its fragments would hold more than {MOST_VALUES:,} values, zeros included")
    dealt = deal(lengths, plan.depth, plan.warps)
    first_positions = np.zeros(len(lengths), np.int64)
    first_positions[dealt.strips] = dealt.offsets[:-1] * WIDTH
    columns, sources = _fragments(matrix, strips, dense, xp.asarray(first_positions), int(lengths.sum()), height)

    spare = xp.full(len(lengths) * height - shape[0], NONE, np.int64)
    rows = xp.concatenate([strips.order, spare]).reshape(len(lengths), height)[xp.asarray(dealt.strips)].ravel()
    places = xp.full(shape[0] if encode_rest else 0, NONE, np.uint32)
    if encode_rest:
        places[rows[rows != NONE]] = xp.flatnonzero(rows != NONE).astype(np.uint32)
    ends = dealt.offsets[1:].astype(np.uint32)
    first_fragments = np.minimum(dealt.tasks[:, :1] + np.arange(plan.stages), dealt.offsets[-1] - 1)
    heads = columns.reshape(len(columns) // WIDTH, WIDTH)[xp.asarray(first_fragments)]
    before = [*map(_bytes, (xp.asarray(dealt.tasks), xp.asarray(ends), rows.astype(np.uint32), heads, columns))]
    after = [_bytes(xp.packbits(sources != matrix.nnz)), _bytes(places)]
    sections = Sections(0, *accumulate([*map(len, before), 2 * len(sources), *map(len, after)]))
    layout = height, sections, len(dealt.strips), len(dealt.tasks) // plan.warps, dealt.piece_blocks

    def encode(values: Array) -> Encoding:
        arrays = [*before, _bytes(xp.concatenate([values, xp.zeros(1, values.dtype)])[sources]), *after]
        if encode_rest is None:
            return SplitEncoding(shape, precision, xp.concatenate(arrays), *layout, None)
        rest = encode_rest(values[left])
        return SplitEncoding(shape, precision, xp.concatenate([*arrays, rest.data]), *layout, replace(rest, data=None))

    return encode


def _fragments(
    matrix: Csr, strips: Strips, dense: Array, first_positions: Array, count: int, height: int
) -> tuple[Array, Array]:
    """The columns of all fragments, and for each of their values its index in the CSR, or nnz for a zero."""
    xp, strip_offsets, ranks = matrix.xp, strips.usage.strip_offsets, offsets_of(dense)
    positions = ranks[:-1] + (first_positions - ranks[strip_offsets[:-1]])[owners_of(strip_offsets)]
    columns = xp.full(count * WIDTH, NONE, np.uint32)
    columns[positions[dense]] = matrix.indices[strips.entries[strips.pair_offsets[:-1][dense]]].astype(np.uint32)

    pair = owners_of(strips.pair_offsets)
    kept = xp.flatnonzero(dense[pair])
    fragment, column = xp.divmod(positions[pair[kept]], WIDTH)
    slots = fragment * (height * WIDTH) + xp.asarray(_slots(height))[strips.rows_within[kept].astype(np.int64), column]
    sources = xp.full(count * height * WIDTH, matrix.nnz, np.int32)
    sources[slots] = strips.entries[kept].astype(np.int32)
    return columns, sources


def _slots(height: int) -> np.ndarray:
    """Where each row and column of a fragment is stored: as [16 rows][lane][register][half], which is mma's order."""
    row, column = np.indices((height, WIDTH))
    lane, register = row % 8 * 4 + column % 8 // 2, row % 16 // 8 + column // 8 * 2
    return ((row // 16 * 32 + lane) * 4 + register) * 2 + column % 2


def _bytes(array: Array) -> Array:
    xp, padding = namespace(array), -array.nbytes % UNIT
    flat = array.ravel().view(np.uint8)
    return xp.concatenate([flat, xp.zeros(padding, np.uint8)]) if padding else flat
