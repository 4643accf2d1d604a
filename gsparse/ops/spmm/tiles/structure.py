"""Measures the properties of a pattern that decide which tile formats suit it."""

import math
import weakref
from functools import cached_property

import numpy as np

from gsparse.core.xp import move_to, sorted_unique
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.tiles.encoding import tile_counts
from gsparse.ops.spmm.tiles.formats.block import BLOCK_AREA, BLOCK_SIDE
from gsparse.ops.spmm.tiles.formats.format import TILE
from gsparse.ops.spmm.tiles.strips import STRIP, STRIPS, balanced_strips

ENTRY_BYTES = 48  # The temporary arrays take this much for each entry of a slab.


class Structure:
    """The properties of a pattern that the choice of a format needs. Each is computed when it is first read."""

    def __init__(self, matrix: Csr) -> None:
        self._shape, self._indptr, self._pattern = matrix.shape, matrix.indptr, matrix.pattern()

    @cached_property
    def crowded_group(self) -> tuple[int, int] | None:
        """The row and first column of a group of four that holds more than two nonzeros, or None for 2:4."""
        for slab in self._pattern.slabs(None, ENTRY_BYTES):
            groups = slab.keys() // 4
            crowded = groups[2:] == groups[:-2]
            if crowded.any():
                entry = crowded.argmax().reshape(1)
                return slab.rows.start + int(slab.owners[entry][0]), int(slab.columns[entry][0]) // 4 * 4
        return None

    @cached_property
    def block_fill(self) -> float:
        """The density of those blocks of 4x4 that are not empty."""
        used = sum(
            len(sorted_unique(slab.keys(BLOCK_SIDE) // BLOCK_SIDE))
            for slab in self._pattern.slabs(None, ENTRY_BYTES, BLOCK_SIDE)
        )
        return self._pattern.nnz / max(used * BLOCK_AREA, 1)

    @cached_property
    def fullest_tile(self) -> int:
        """The greatest number of nonzeros in any tile."""
        xp, counts = self._pattern.workspace.xp, tile_counts(self._shape)
        first_tiles = np.argsort(balanced_strips(self._indptr), axis=None) // STRIPS * counts[1]  # Each strip has one.
        nonzeros = xp.zeros(math.prod(counts), np.int32)
        for slab in self._pattern.slabs(None, ENTRY_BYTES, STRIP):
            own = slab.xp.asarray(first_tiles[slab.rows.start // STRIP : -(-slab.rows.stop // STRIP)])
            if len(slab.columns):
                xp.add.at(nonzeros, move_to(own[slab.owners // STRIP] + slab.columns // TILE, xp), np.int32(1))
        return int(nonzeros.max())


_known: weakref.WeakKeyDictionary[Csr, Structure] = weakref.WeakKeyDictionary()


def structure_of(matrix: Csr) -> Structure:
    return _known.setdefault(matrix, Structure(matrix))
