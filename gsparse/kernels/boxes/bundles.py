"""Bundles: a few rows that act as one, so that each row of B is loaded once for all of them.

row 0    a . b .         columns   0     2     3
row 1    . . c d         values   a -   b c   - d
"""

import weakref
from typing import NamedTuple

import numpy as np

from gsparse.matrices.csr import Csr
from gsparse.matrices.similarity import COLUMN_BITS, similar_order
from gsparse.xp import Array, distinct, offsets_of, owners_of, to_host

SIZES = (1, 2, 4, 8)


class Bundles(NamedTuple):
    """The pattern that a plan's parts see. Each of its rows is a bundle, with the union of its members' columns."""

    starts: Array  # of each bundle in `indices`
    indices: Array
    members: Array | None  # the rows of A in the order of the bundles, unless that is their own
    sources: Array | None  # for each of `indices`, then for padding, and each member: its nonzero of A, or nnz


class Outline(NamedTuple):
    lengths: np.ndarray
    distinct_lengths: np.ndarray
    gathers: int  # the sum of the lengths
    widest_span: int  # from a bundle's first column to its last


def bundles_of(matrix: Csr, size: int, similar: bool) -> Bundles:
    xp, members = matrix.xp, similar_order(matrix) if similar else None
    if size == 1:
        return Bundles(matrix.indptr[:-1] if members is None else matrix.indptr[members], matrix.indices, members, None)
    position = _positions(matrix, similar)
    entries = position // size << COLUMN_BITS | matrix.indices
    unions = distinct(entries)
    sources = xp.full((len(unions) + 1, size), matrix.nnz, np.int32)
    sources[xp.searchsorted(unions, entries), position % size] = xp.arange(matrix.nnz, dtype=np.int32)
    starts = xp.asarray(offsets_of(bundle_lengths(matrix, size, similar))[:-1])
    return Bundles(starts, (unions % 2**COLUMN_BITS).astype(np.int32), members, sources)


def bundle_lengths(matrix: Csr, size: int, similar: bool) -> np.ndarray:
    return outline_of(matrix, size, similar).lengths


_outlines: weakref.WeakKeyDictionary[Csr, dict[tuple[int, bool], Outline]] = weakref.WeakKeyDictionary()


def outline_of(matrix: Csr, size: int, similar: bool) -> Outline:
    known = _outlines.setdefault(matrix, {})
    if (size, similar) not in known:
        known[size, similar] = _outline(matrix, size, similar)
    return known[size, similar]


def _outline(matrix: Csr, size: int, similar: bool) -> Outline:
    xp = matrix.xp
    if size == 1 and similar:
        own = outline_of(matrix, 1, False)
        return own._replace(lengths=own.lengths[to_host(similar_order(matrix))])
    indptr, columns = matrix.indptr, matrix.indices
    if size > 1:
        unions = distinct(_positions(matrix, similar) // size << COLUMN_BITS | columns)
        indptr = xp.searchsorted(unions, xp.arange(-(-matrix.shape[0] // size) + 1) << COLUMN_BITS)
        columns = unions
    filled = xp.flatnonzero(xp.diff(indptr))
    span = int((columns[indptr[filled + 1] - 1] - columns[indptr[filled]]).max()) if matrix.nnz else 0
    lengths = np.diff(to_host(indptr))
    return Outline(lengths, distinct(lengths), len(columns), span)


def _positions(matrix: Csr, similar: bool) -> Array:
    """For each nonzero, where its row stands in the order of the bundles."""
    rows = owners_of(matrix.indptr)
    return matrix.xp.argsort(similar_order(matrix))[rows] if similar else rows
