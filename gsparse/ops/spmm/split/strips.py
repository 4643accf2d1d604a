"""Finds the columns that each strip of rows uses, and those of them that are dense enough for tensor cores."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gsparse.core.xp import Array, copy_into, counts_to_offsets, expand_offsets, move_to, to_host
from gsparse.matrices.csr import Csr
from gsparse.matrices.similarity import similar_order
from gsparse.matrices.workspace import Slab
from gsparse.ops.spmm.base import Summary, once_per_matrix

HEIGHTS = (16, 32, 64)
WIDTH = 16  # A fragment has as many columns as one mma adds up.
THRESHOLDS = (1, 4)  # The planner tries these, so one pass over the matrix counts both.
ENTRY_BYTES = 88  # The temporary arrays take this much for each entry of a slab.


class Selection(NamedTuple):
    """The rule that says which nonzeros go to tensor cores."""

    height: int  # A strip has so many rows.
    threshold: int  # A strip's column is dense if so many of its rows use it.
    similar: bool  # Strips hold rows that share columns, not consecutive ones.


class StripStats(NamedTuple):
    """The work that a selection gives the tensor cores."""

    strips: int  # Only strips with fragments count.
    fragments: int
    longest: int  # The most fragments in one strip.
    dense_nnz: int


class Usage(NamedTuple):
    """The pairs of a strip and a column that it uses, sorted by strip and then by column."""

    rows: Array  # The number of the strip's rows that use the column.
    strip_offsets: Array  # The position of each strip's first pair.

    def dense(self, threshold: int) -> Array:
        """Return which pairs go to tensor cores. Less than a fragment's worth would not repay a strip's sums."""
        dense = self.rows >= threshold
        if threshold == 1:
            return dense
        nonzeros = counts_to_offsets(self.rows * dense)[self.strip_offsets]
        return dense & (nonzeros[1:] - nonzeros[:-1] >= threshold * WIDTH)[expand_offsets(self.strip_offsets)]


class Strips:
    """The nonzeros of a slab of whole strips, sorted by strip and then by column."""

    def __init__(self, slab: Slab, height: int) -> None:
        xp, keys = slab.xp, slab.keys(height)
        self.slab, self.numbers = slab, slice(slab.rows.start // height, -(-slab.rows.stop // height))
        self.order = xp.argsort(keys, kind="stable")  # These are the sorted nonzeros' indices in the slab.
        keys = keys[self.order]
        begins = xp.ones(len(keys) + 1, bool)
        begins[1:-1] = keys[1:] != keys[:-1]
        self.pair_offsets = xp.flatnonzero(begins)
        strip_offsets = slab.group_offsets(keys[self.pair_offsets[:-1]], height)
        self.usage = Usage((self.pair_offsets[1:] - self.pair_offsets[:-1]).astype(np.uint8), strip_offsets)


def sort_strips(matrix: Csr, height: int, similar: bool) -> Iterator[Strips]:
    for slab in matrix.pattern().slabs(similar_order(matrix) if similar else None, ENTRY_BYTES, height):
        yield Strips(slab, height)


def count_fragments(matrix: Csr, selection: Selection) -> tuple[np.ndarray, int]:
    """Return the number of fragments in each strip, and of nonzeros in all fragments together."""
    height, threshold, similar = selection
    thresholds = THRESHOLDS if threshold in THRESHOLDS else (threshold,)
    return _count_for_thresholds(matrix, height, similar, thresholds)[thresholds.index(threshold)]


@once_per_matrix
def _count_for_thresholds(
    matrix: Csr, height: int, similar: bool, thresholds: tuple[int, ...]
) -> list[tuple[np.ndarray, int]]:
    columns = np.zeros((len(thresholds), -(-matrix.shape[0] // height)), np.int64)
    nonzeros = [0] * len(thresholds)
    for strips in sort_strips(matrix, height, similar):
        for index, dense in enumerate(map(strips.usage.dense, thresholds)):
            columns[index, strips.numbers] = np.diff(to_host(counts_to_offsets(dense)[strips.usage.strip_offsets]))
            nonzeros[index] += int((strips.usage.rows * dense).sum())
        del strips, dense
    return list(zip(-(-columns // WIDTH), nonzeros, strict=True))


@once_per_matrix
def strip_stats(matrix: Csr, selection: Selection) -> StripStats:
    fragments, dense_nnz = count_fragments(matrix, selection)
    counts = np.count_nonzero(fragments), fragments.sum(), fragments.max(initial=0), dense_nnz
    return StripStats._make(map(int, counts))


class Remainder(NamedTuple):
    """The nonzeros that a selection leaves to CUDA cores."""

    matrix: Csr
    mask: Array  # For each nonzero of the whole matrix, it tells whether the remainder holds it.


@once_per_matrix
def find_remainder(matrix: Csr, selection: Selection) -> Remainder:
    xp, (height, threshold, similar) = matrix.xp, selection
    mask, lengths = xp.zeros(matrix.nnz, bool), xp.zeros(matrix.shape[0], np.int64)
    for strips in sort_strips(matrix, height, similar):
        slab = strips.slab
        sparse = slab.xp.empty(len(strips.order), bool)
        sparse[strips.order] = ~strips.usage.dense(threshold)[expand_offsets(strips.pair_offsets)]
        mask[move_to(slab.entries()[sparse], xp)] = True
        before = counts_to_offsets(sparse)[slab.offsets]
        copy_into(lengths[slab.rows], before[1:] - before[:-1])
        del strips, slab, sparse
    if similar:
        lengths[similar_order(matrix)] = lengths.copy()
    left = matrix.with_values(matrix.values[mask])
    return Remainder(replace(left, indptr=counts_to_offsets(lengths), indices=matrix.indices[mask]), mask)


# ---- The sections that this family adds to a summary


def section_name(height: int, similar: bool) -> str:
    return f"strips of {height}{' similar' * similar} rows"


def _section(matrix: Csr, height: int, similar: bool) -> list[list[int]]:
    return [list(strip_stats(matrix, Selection(height, threshold, similar))) for threshold in THRESHOLDS]


FEATURES: dict[str, Callable[[Csr], list[list[int]]]] = {
    section_name(height, similar): partial(_section, height=height, similar=similar)
    for height in HEIGHTS
    for similar in (False, True)
}


def read_strip_stats(summary: Summary, selection: Selection) -> StripStats:
    """Read a selection's statistics from a summary, in which one threshold stands for all above 1."""
    return StripStats(*summary[section_name(selection.height, selection.similar)][selection.threshold > 1])


def describe_strips(section: list[list[int]]) -> str:
    """Describe one of these sections of a summary in words."""
    return "; ".join(
        f"at a threshold of {threshold}, {each.dense_nnz} nonzeros in {each.fragments} fragments of {each.strips} "
        f"strips, the longest of {each.longest}"
        for threshold, each in zip(THRESHOLDS, map(StripStats._make, section), strict=True)
    )
