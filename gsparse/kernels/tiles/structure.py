"""What a matrix's pattern offers the tile formats."""

import weakref
from functools import cached_property

import numpy as np

from gsparse.kernels.tiles.encoding import tile_counts
from gsparse.kernels.tiles.formats.block import AREA, SIDE
from gsparse.kernels.tiles.formats.format import TILE
from gsparse.kernels.tiles.strips import balanced_strips, rows_of
from gsparse.matrices.csr import Csr
from gsparse.xp import owners_of


class Structure:
    def __init__(self, matrix: Csr) -> None:
        self._xp, self._shape = matrix.xp, matrix.shape
        self._indptr, self._indices = matrix.indptr, matrix.indices

    @cached_property
    def crowded_group(self) -> tuple[int, int] | None:
        """The row and first column of a group of four that holds more than two nonzeros, if there is one."""
        group = self._indices // 4
        crowded = group[2:] == group[:-2]
        for back in (1, 2):  # three neighbours in the arrays are no group if a row ends between them
            row_ends = self._indptr[1:-1] - back
            crowded[row_ends[(row_ends >= 0) & (row_ends < len(crowded))]] = False
        if not crowded.any():
            return None
        entry = crowded.argmax().reshape(1)
        return int(self._xp.searchsorted(self._indptr, entry, side="right")[0]) - 1, 4 * int(group[entry][0])

    @cached_property
    def block_fill(self) -> float:
        """How full the blocks that hold anything are."""
        across = -(-self._shape[1] // SIDE)
        used = self._xp.zeros(-(-self._shape[0] // SIDE) * across, bool)
        used[owners_of(self._indptr) // SIDE * across + self._indices // SIDE] = True
        return len(self._indices) / max(int(used.sum(dtype=np.int64)) * AREA, 1)

    @cached_property
    def fullest_tile(self) -> int:
        """The most nonzeros in any tile."""
        if len(self._indices) == 0:
            return 0
        first_tiles = np.argsort(rows_of(balanced_strips(self._indptr))) // TILE * tile_counts(self._shape)[1]
        tiles = self._xp.asarray(first_tiles)[owners_of(self._indptr)] + self._indices // TILE
        return int(self._xp.bincount(tiles).max())


_known: weakref.WeakKeyDictionary[Csr, Structure] = weakref.WeakKeyDictionary()


def structure_of(matrix: Csr) -> Structure:
    return _known.setdefault(matrix, Structure(matrix))
