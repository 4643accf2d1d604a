"""Bundles: a few rows that act as one, so that each row of B is loaded once for all of them.

row 0    a . b .         columns   0     2     3
row 1    . . c d         values   a -   b c   - d
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gsparse.core.xp import Array, copy_into, counts_to_offsets, move_to, namespace, sorted_unique, to_host
from gsparse.matrices.csr import Csr
from gsparse.matrices.features import length_features, locality_features, longest_first, popularity_features
from gsparse.matrices.similarity import similar_order
from gsparse.matrices.workspace import key_columns
from gsparse.ops.spmm.base import once_per_matrix

SIZES = (1, 2, 4, 8)
ENTRY_BYTES = 56  # The temporary arrays take this much for each entry of a slab.


class Bundles(NamedTuple):
    """The pattern that a plan's parts see. Each of its rows is a bundle, with the union of its members' columns."""

    indices: Array
    # For each index and each member, this is the position of its nonzero in A, or nnz if it has none. One more row
    # serves padding. It is None for bundles of one row.
    sources: Array | None


class BundleStats(NamedTuple):
    """The lengths and spans of a matrix's bundles, which need less memory than the bundles themselves."""

    lengths: np.ndarray
    distinct_lengths: np.ndarray
    gathers: int  # The sum of the lengths, which is the number of loads of a row of B.
    widest_span: int  # The greatest distance from a bundle's first column to its last.


def make_bundles(matrix: Csr, size: int, similar: bool) -> Bundles:
    """Merge each `size` rows into a bundle. With `similar`, rows are first sorted by the columns that they share."""
    xp = matrix.workspace.xp
    if size == 1:
        return Bundles(move_to(matrix.indices, xp), None)
    gathers, filled = bundle_stats(matrix, size, similar).gathers, 0
    indices, sources = xp.empty(gathers, np.int32), xp.full((gathers + 1, size), matrix.nnz, np.int32)
    for slab in matrix.pattern().slabs(bundle_members(matrix, similar), ENTRY_BYTES, size):
        keys = slab.keys(size)
        unions = sorted_unique(keys)
        own = slice(filled, filled + len(unions))
        copy_into(indices[own], key_columns(unions))
        places = slab.xp.searchsorted(unions, keys) * size + slab.owners % size
        sources[own].ravel()[move_to(places, xp)] = move_to(slab.entries(), xp)
        filled = own.stop
        del keys, unions, places
    return Bundles(indices, sources)


def bundle_members(matrix: Csr, similar: bool) -> Array | None:
    """Return the rows of A in the order of the bundles, or None if that is their own order."""
    return similar_order(matrix) if similar else None


def bundle_starts(matrix: Csr, size: int, similar: bool) -> Array:
    """Return the position at which each bundle begins in `Bundles.indices`."""
    if size > 1:
        return counts_to_offsets(bundle_stats(matrix, size, similar).lengths)[:-1]
    return matrix.indptr[similar_order(matrix)] if similar else matrix.indptr[:-1]


@once_per_matrix
def bundle_stats(matrix: Csr, size: int, similar: bool) -> BundleStats:
    if size == 1 and similar:
        own = bundle_stats(matrix, 1, False)
        return own._replace(lengths=own.lengths[to_host(similar_order(matrix))])
    if size == 1:
        lengths, span = matrix.row_lengths.astype(np.int32), _widest_span(matrix.indptr, matrix.indices)
    else:
        lengths, span = np.empty(-(-matrix.shape[0] // size), np.int32), 0
        for slab in matrix.pattern().slabs(bundle_members(matrix, similar), ENTRY_BYTES, size):
            offsets, unions = slab.unions(size)
            lengths[slab.rows.start // size :][: len(offsets) - 1] = np.diff(to_host(offsets))
            span = max(span, _widest_span(offsets, unions))
            del unions
    return BundleStats(lengths, sorted_unique(lengths).astype(np.int64), int(lengths.sum()), span)


def _widest_span(offsets: Array, columns: Array) -> int:
    if len(columns) == 0:
        return 0
    filled = namespace(offsets).flatnonzero(offsets[1:] - offsets[:-1])
    return int((columns[offsets[filled + 1] - 1] - columns[offsets[filled]]).max())


# ---- The sections that this family adds to a summary

LOCALITY, LOCALITY_BY_LENGTH, LOCALITY_SIMILAR = "locality", "locality, longest rows first", "locality, similar rows"
POPULARITY = "popularity of columns"


def lengths_section(bundle: int, similar: bool) -> str:
    """Return the name of the summary's section that holds the lengths of these bundles."""
    return "lengths of " + (f"bundles of {bundle} " if bundle > 1 else "") + "similar " * similar + "rows"


def _length_features(matrix: Csr, bundle: int, similar: bool) -> dict[str, Any]:
    stats = bundle_stats(matrix, bundle, similar)
    return length_features(stats.lengths) | {"span": stats.widest_span}


FEATURES: dict[str, Callable[[Csr], Any]] = {
    **{
        lengths_section(bundle, similar): partial(_length_features, bundle=bundle, similar=similar)
        for similar in (False, True)
        for bundle in SIZES
    },
    POPULARITY: popularity_features,
    LOCALITY: locality_features,
    LOCALITY_BY_LENGTH: lambda matrix: locality_features(matrix, longest_first(matrix.row_lengths)),
    LOCALITY_SIMILAR: lambda matrix: locality_features(matrix, to_host(similar_order(matrix))),
}
