"""Which columns each strip of rows uses, and which of those are dense enough for tensor cores."""

import weakref
from typing import Any, NamedTuple

import numpy as np

from gsparse.matrices.csr import Csr
from gsparse.matrices.similarity import similar_order
from gsparse.xp import Array, offsets_of, owners_of, to_host

WIDTH = 16  # the columns of a fragment: what one mma adds up


class Selection(NamedTuple):
    """The rule that says which nonzeros go to tensor cores."""

    height: int  # the rows of a strip
    threshold: int  # a strip's column is dense if so many of its rows use it
    similar: bool  # strips hold rows that share columns, not consecutive ones


class Census(NamedTuple):
    strips: int  # that have fragments
    fragments: int
    longest: int  # the most fragments in one strip
    dense_nnz: int


class Usage(NamedTuple):
    """Each pair of a strip and a column that it uses, in that order."""

    rows: Array  # how many of the strip's rows use the column
    strip_offsets: Array  # where each strip's pairs begin

    def dense(self, threshold: int) -> Array:
        """Which pairs go to tensor cores. Less than a fragment's worth would not repay a strip's sums in memory."""
        dense = self.rows >= threshold
        if threshold == 1:
            return dense
        nonzeros = offsets_of(self.rows * dense)[self.strip_offsets]
        return dense & (nonzeros[1:] - nonzeros[:-1] >= threshold * WIDTH)[owners_of(self.strip_offsets)]


class Strips:
    """A matrix's nonzeros, sorted by strip and then by column."""

    def __init__(self, matrix: Csr, height: int, similar: bool) -> None:
        xp, rows = matrix.xp, matrix.shape[0]
        self.order = similar_order(matrix) if similar else xp.arange(rows)
        places = (xp.argsort(self.order) if similar else self.order)[owners_of(matrix.indptr)]
        keys = places // height << 31 | matrix.indices
        self.entries = xp.argsort(keys, kind="stable")  # their indices in the CSR
        self.rows_within = (places % height).astype(np.uint8)[self.entries]
        keys = keys[self.entries]
        begins = xp.ones(matrix.nnz + 1, bool)
        begins[1:-1] = keys[1:] != keys[:-1]
        self.pair_offsets = xp.flatnonzero(begins)
        strip_offsets = xp.searchsorted(keys[self.pair_offsets[:-1]], xp.arange(-(-rows // height) + 1) << 31)
        self.usage = Usage((self.pair_offsets[1:] - self.pair_offsets[:-1]).astype(np.uint8), strip_offsets)

    def sparse_entries(self, threshold: int) -> Array:
        """For each nonzero of the CSR, whether it is left to CUDA cores."""
        sparse = ~self.usage.dense(threshold)[owners_of(self.pair_offsets)]
        in_csr_order = sparse.copy()
        in_csr_order[self.entries] = sparse
        return in_csr_order


def subset(matrix: Csr, kept: Array) -> Csr:
    indptr = offsets_of(kept)[matrix.indptr]
    return Csr(matrix.shape, indptr, matrix.indices[kept], matrix.values[kept], matrix.precision)


_known: weakref.WeakKeyDictionary[Csr, dict[tuple, Any]] = weakref.WeakKeyDictionary()


def census(matrix: Csr, selection: Selection) -> Census:
    """What tensor cores get."""
    known, (height, threshold, similar) = _known.setdefault(matrix, {}), selection
    if (height, similar) not in known:
        known[height, similar] = Strips(matrix, height, similar).usage
    if ("census", selection) not in known:
        usage = known[height, similar]
        dense = usage.dense(threshold)
        fragments = -(-np.diff(to_host(offsets_of(dense)[usage.strip_offsets])) // WIDTH)
        counts = np.count_nonzero(fragments), fragments.sum(), fragments.max(initial=0), (usage.rows * dense).sum()
        known["census", selection] = Census._make(map(int, counts))
    return known["census", selection]


def remainder(matrix: Csr, selection: Selection) -> Csr:
    """What CUDA cores get."""
    known, (height, threshold, similar) = _known.setdefault(matrix, {}), selection
    if ("remainder", selection) not in known:
        known["remainder", selection] = subset(matrix, Strips(matrix, height, similar).sparse_entries(threshold))
    return known["remainder", selection]
