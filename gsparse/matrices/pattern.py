"""Goes through the entries of a sparse pattern in slabs of rows, in any order of the rows."""

from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np

from gsparse.core.xp import Array, distinct, moved, namespace, offsets_of, owners_of
from gsparse.matrices.workspace import Workspace

COLUMN_BITS = 31
ROW_BYTES = 40  # The offsets of rows in another order take this much for each row.


class Slab(NamedTuple):
    rows: slice  # positions in the order of the rows
    offsets: Array  # where the entries of each row begin in this slab, and where the last ends
    owners: Array  # each entry's row, counted from the slab's first
    columns: Array
    shifts: Array  # for each row, its offset in the pattern less its offset in this slab

    @property
    def xp(self) -> ModuleType:
        return namespace(self.offsets)

    def entries(self) -> Array:
        """Each entry's index in the pattern."""
        return (self.shifts[self.owners] + self.xp.arange(len(self.owners))).astype(np.int32)

    def keys(self, height: int = 1) -> Array:
        """For each entry, one number that sorts by its group of `height` rows and then by its column."""
        keys = self.owners // height
        keys <<= COLUMN_BITS
        keys |= self.columns
        return keys

    def group_offsets(self, sorted_keys: Array, height: int) -> Array:
        """Where each group of rows begins among these keys, and where the last ends."""
        groups = -(-(len(self.offsets) - 1) // height)
        return self.xp.searchsorted(sorted_keys, self.xp.arange(groups + 1) << COLUMN_BITS)

    def unions(self, height: int) -> tuple[Array, Array]:
        """The offsets and the sorted keys of the columns that each group of rows uses."""
        keys = distinct(self.keys(height))
        return self.group_offsets(keys, height), keys


def columns_of(keys: Array) -> Array:
    return (keys % 2**COLUMN_BITS).astype(np.int32)


class Pattern:
    """The offsets and columns of a CSR matrix. Once rows are taken out of order, it holds the columns on the device."""

    def __init__(self, indptr: Array, indices: Array, workspace: Workspace) -> None:
        self.rows, self.nnz, self.workspace = len(indptr) - 1, len(indices), workspace
        self._indptr, self._indices = indptr, indices
        self._copies: dict[ModuleType, Array] = {}

    def slabs(self, order: Array | None, bytes_each: int, height: int = 1, overlap: int = 0) -> Iterator[Slab]:
        """Slabs of whole groups of `height` rows. Each but the last ends with `overlap` rows of the next one."""
        row_xp = self.workspace.library_for(self.rows * ROW_BYTES)
        offsets = moved(self._indptr, row_xp)
        starts = offsets[:-1]
        if order is not None:
            starts, ends = (each[moved(order, row_xp)] for each in (starts, offsets[1:]))
            offsets = offsets_of(ends - starts)
            del ends
        for rows in self.workspace.row_ranges(offsets, bytes_each, height):
            rows = slice(rows.start, min(rows.stop + overlap, len(starts)))
            own = offsets[rows.start : rows.stop + 1]
            first, last = int(own[0]), int(own[-1])
            xp = self.workspace.library_for((last - first) * bytes_each)  # A single row may exceed a slab.
            own = moved(own, xp) - first
            owners, shifts = owners_of(own), moved(starts[rows], xp) - own[:-1]
            if order is None:
                columns = moved(self._indices[first:last], xp)
            else:
                columns = self._indices_in(xp)[shifts[owners] + xp.arange(last - first)]
            yield Slab(rows, own, owners, columns, shifts)

    def _indices_in(self, xp: ModuleType) -> Array:
        if xp not in self._copies:
            self._copies[xp] = moved(self._indices, xp)
        return self._copies[xp]
