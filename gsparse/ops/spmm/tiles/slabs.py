"""Cuts a matrix into slabs of tiles that fit its workspace, and writes each slab out dense."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gsparse.core.xp import Array, counts_to_offsets, expand_offsets, move_to, namespace, to_host
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.tiles.formats.format import TILE
from gsparse.ops.spmm.tiles.strips import STRIP, rows_of

WEIGHT_BYTES = 20  # The temporary arrays take this much for each weight of a slab, zeros included.


class TileSlab(NamedTuple):
    """Tiles that are stored one after another: whole rows of tiles, or a part of one such row."""

    rows: np.ndarray  # of the matrix, in the order of the tiles. Those past its end are empty.
    k_tiles: range
    starts: np.ndarray  # for each row, where its entries in these tiles begin in the CSR
    ends: np.ndarray

    @property
    def size(self) -> int:
        """The number of tiles."""
        return len(self.rows) // TILE * len(self.k_tiles)

    @property
    def nnz(self) -> int:
        return int((self.ends - self.starts).sum())

    def entries(self, matrix: Csr) -> tuple[Array, Array, Array]:
        """The row and the column within this slab, and the value, of each entry, in the workspace's library."""
        xp, offsets = matrix.workspace.xp, counts_to_offsets(self.ends - self.starts)
        rows = expand_offsets(xp.asarray(offsets))
        if matrix.xp is np:  # Rows that adjoin are copied at once, which is many times as fast as a gather.
            breaks = self.starts[1:] != self.ends[:-1]
            runs = list(map(slice, self.starts[np.r_[True, breaks]].tolist(), self.ends[np.r_[breaks, True]].tolist()))
            columns, values = (np.concatenate([each[run] for run in runs]) for each in (matrix.indices, matrix.values))
        else:
            entries = xp.asarray(self.starts - offsets[:-1])[rows] + xp.arange(len(rows))
            columns, values = matrix.indices[entries], matrix.values[entries]
        return rows, move_to(columns, xp) - self.k_tiles.start * TILE, move_to(values, xp)

    def tiles(self, rows: Array, columns: Array, items: Array) -> Array:
        xp = namespace(items)
        row = xp.arange(len(self.rows), dtype=np.int32)
        row_starts = (row // TILE * len(self.k_tiles) * TILE + row % TILE) * TILE
        tiles = xp.zeros((self.size, TILE, TILE), items.dtype)
        tiles.ravel()[row_starts[rows] + columns // TILE * TILE**2 + columns % TILE] = items
        return tiles


def tile_slabs(matrix: Csr, strips: np.ndarray, k_tiles: int, entry_bytes: int, most_tiles: int) -> Iterator[TileSlab]:
    indptr, last = to_host(matrix.indptr), matrix.shape[0]
    fullest = (indptr[np.minimum(strips + STRIP, last)] - indptr[np.minimum(strips, last)]).sum(axis=1).max()
    count = max(min(matrix.workspace.items(WEIGHT_BYTES * TILE**2 + entry_bytes * fullest / k_tiles), most_tiles), 1)
    height, parts = max(count // k_tiles, 1), [*range(0, k_tiles, count), k_tiles]
    for first in range(0, len(strips), height):
        rows = rows_of(strips[first : first + height])
        bounds = indptr[np.minimum([rows, rows + 1], last)]
        if count < k_tiles:
            columns = np.array(parts) * TILE
            bounds = np.array(
                [start + to_host(matrix.indices[start:end]).searchsorted(columns) for start, end in bounds.T.tolist()]
            ).T
        for (start, stop), (starts, ends) in zip(pairwise(parts), pairwise(bounds), strict=True):
            yield TileSlab(rows, range(start, stop), starts, ends)
