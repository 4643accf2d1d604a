"""Bundles: a few rows that act as one, so that each row of B is loaded once for all of them.

row 0    a . b .         columns   0     2     3
row 1    . . c d         values   a -   b c   - d
"""

import weakref
from typing import NamedTuple

import numpy as np

from gsparse.core.xp import Array, copy_into, counts_to_offsets, move_to, namespace, sorted_unique, to_host
from gsparse.matrices.csr import Csr
from gsparse.matrices.similarity import similar_order
from gsparse.matrices.workspace import key_columns

SIZES = (1, 2, 4, 8)
ENTRY_BYTES = 56  # The temporary arrays take this much for each entry of a slab.


class Bundles(NamedTuple):
    """The pattern that a plan's parts see. Each of its rows is a bundle, with the union of its members' columns."""

    indices: Array
    # For each index and each member, this is the position of its nonzero in A, or nnz if it has none. One more row
    # serves padding. It is None for bundles of one row.
    sources: Array | None


class Outline(NamedTuple):
    """The lengths and spans of a matrix's bundles, which need less memory than the bundles themselves."""

    lengths: np.ndarray
    distinct_lengths: np.ndarray
    gathers: int  # The sum of the lengths, which is the number of loads of a row of B.
    widest_span: int  # The greatest distance from a bundle's first column to its last.


def bundles_of(matrix: Csr, size: int, similar: bool) -> Bundles:
    """Merge each `size` rows into a bundle. With `similar`, rows are first sorted by the columns that they share."""
    xp = matrix.workspace.xp
    if size == 1:
        return Bundles(move_to(matrix.indices, xp), None)
    gathers, filled = outline_of(matrix, size, similar).gathers, 0
    indices, sources = xp.empty(gathers, np.int32), xp.full((gathers + 1, size), matrix.nnz, np.int32)
    for slab in matrix.pattern().slabs(members_of(matrix, similar), ENTRY_BYTES, size):
        keys = slab.keys(size)
        unions = sorted_unique(keys)
        own = slice(filled, filled + len(unions))
        copy_into(indices[own], key_columns(unions))
        places = slab.xp.searchsorted(unions, keys) * size + slab.owners % size
        sources[own].ravel()[move_to(places, xp)] = move_to(slab.entries(), xp)
        filled = own.stop
        del keys, unions, places
    return Bundles(indices, sources)


def members_of(matrix: Csr, similar: bool) -> Array | None:
    """Return the rows of A in the order of the bundles, or None if that is their own order."""
    return similar_order(matrix) if similar else None


def bundle_starts(matrix: Csr, size: int, similar: bool) -> Array:
    """Return the position at which each bundle begins in `Bundles.indices`."""
    if size > 1:
        return counts_to_offsets(bundle_lengths(matrix, size, similar))[:-1]
    return matrix.indptr[similar_order(matrix)] if similar else matrix.indptr[:-1]


def bundle_lengths(matrix: Csr, size: int, similar: bool) -> np.ndarray:
    return outline_of(matrix, size, similar).lengths


_stats: weakref.WeakKeyDictionary[Csr, dict[tuple[int, bool], Outline]] = weakref.WeakKeyDictionary()


def outline_of(matrix: Csr, size: int, similar: bool) -> Outline:
    """Return the statistics of a matrix's bundles, which are computed once for each matrix."""
    known = _stats.setdefault(matrix, {})
    if (size, similar) not in known:
        known[size, similar] = _measure_bundles(matrix, size, similar)
    return known[size, similar]


def _measure_bundles(matrix: Csr, size: int, similar: bool) -> Outline:
    if size == 1 and similar:
        own = outline_of(matrix, 1, False)
        return own._replace(lengths=own.lengths[to_host(similar_order(matrix))])
    if size == 1:
        lengths, span = matrix.row_lengths.astype(np.int32), _widest_span(matrix.indptr, matrix.indices)
    else:
        lengths, span = np.empty(-(-matrix.shape[0] // size), np.int32), 0
        for slab in matrix.pattern().slabs(members_of(matrix, similar), ENTRY_BYTES, size):
            offsets, unions = slab.unions(size)
            lengths[slab.rows.start // size :][: len(offsets) - 1] = np.diff(to_host(offsets))
            span = max(span, _widest_span(offsets, unions))
            del unions
    return Outline(lengths, sorted_unique(lengths).astype(np.int64), int(lengths.sum()), span)


def _widest_span(offsets: Array, columns: Array) -> int:
    if len(columns) == 0:
        return 0
    filled = namespace(offsets).flatnonzero(offsets[1:] - offsets[:-1])
    return int((columns[offsets[filled + 1] - 1] - columns[offsets[filled]]).max())
