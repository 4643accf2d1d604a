"""Cuts a matrix into tiles, a slab of rows at a time, and stores them in a format."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gsparse.kernels.family import Encoding
from gsparse.kernels.tiles.formats import FORMATS
from gsparse.kernels.tiles.formats.format import TILE, UNIT, UNIT_WORDS
from gsparse.kernels.tiles.strips import STRIPS, balanced_strips, rows_of
from gsparse.matrices.csr import Csr
from gsparse.xp import Array, namespace, offsets_of, owners_of, to_host

SLAB_WEIGHTS = 2**25  # bounds the temporary arrays


def tile_counts(shape: tuple[int, int]) -> tuple[int, int]:
    """Down and across. A matrix with a zero dimension has tiles too, so that a kernel writes its zeros."""
    return max(-(-shape[0] // TILE), 1), max(-(-shape[1] // TILE), 1)


@dataclass(frozen=True, eq=False)
class TilesEncoding(Encoding):
    """`data` holds the tiles, row by row. Their strips' first rows follow, then their offsets in UNITs, in 32 bits."""

    format: str
    tile_bytes: int  # of all tiles together
    largest_tile: int
    explicit_zeros: np.ndarray  # the entries that the formats leave out, as indices into the tiles; on the host

    def overwritten_by(self, other: Self) -> Self | None:
        """Zeros take no room, so the size depends on the values. Smaller tiles leave a gap before the strips."""
        if other.tile_bytes > self.tile_bytes or other.largest_tile > self.largest_tile:
            return None
        self.data[: other.tile_bytes] = other.data[: other.tile_bytes]
        self.data[self.tile_bytes :] = other.data[other.tile_bytes :]
        return replace(self, explicit_zeros=other.explicit_zeros)

    def decode(self) -> Csr:
        xp, (rows, cols), (row_tiles, k_tiles) = namespace(self.data), self.shape, tile_counts(self.shape)
        words = self.data[: self.tile_bytes].view(np.uint16)
        strips, offsets = xp.split(self.data[self.tile_bytes :].view(np.uint32).astype(np.int64), [row_tiles * STRIPS])
        pieces = []
        for slab in _slabs(self.shape):
            first, last = slab.start * k_tiles, slab.stop * k_tiles
            bounds = offsets[first : last + 1]
            stored = words[int(bounds[0]) * UNIT_WORDS : int(bounds[-1]) * UNIT_WORDS]
            tiles = FORMATS[self.format].unpack(stored, bounds - bounds[0]).ravel()
            mask, zeros = tiles != 0, self.explicit_zeros - first * TILE**2
            mask[xp.asarray(zeros[(zeros >= 0) & (zeros < len(mask))])] = True
            dense = (each.reshape(-1, k_tiles, TILE, TILE).swapaxes(1, 2) for each in (tiles, mask))
            dense_tiles, dense_mask = (each.reshape(-1, k_tiles * TILE)[:, :cols] for each in dense)
            pieces.append(Csr.from_dense(dense_tiles, dense_mask, self.precision))
        as_stored = offsets_of(xp.concatenate([xp.diff(piece.indptr) for piece in pieces]))
        indptr, _, entries = _gathered(as_stored, np.argsort(rows_of(to_host(strips)))[:rows])
        indices = xp.concatenate([piece.indices for piece in pieces])[entries]
        values = xp.concatenate([piece.values for piece in pieces])[entries].view(self.precision.storage)
        return Csr(self.shape, indptr, indices, values, self.precision)


def encode(matrix: Csr, format: str) -> TilesEncoding:
    xp, k_tiles, strips = matrix.xp, tile_counts(matrix.shape)[1], balanced_strips(matrix.indptr)
    words, units, zeros = [], [], []
    for slab in _slabs(matrix.shape):
        _, rows, entries = _gathered(matrix.indptr, rows_of(strips[slab]))
        columns, bits = matrix.indices[entries], matrix.values.view(np.uint16)[entries]
        row = xp.arange(len(slab) * TILE)
        row_starts = (row // TILE * k_tiles * TILE + row % TILE) * TILE
        places = row_starts[rows] + columns // TILE * np.int64(TILE**2) + columns % TILE
        tiles = xp.zeros((len(slab) * k_tiles, TILE, TILE), np.uint16)
        tiles.ravel()[places] = bits
        zeros.append(to_host(places[bits == 0]) + slab.start * k_tiles * TILE**2)
        packed, sizes = FORMATS[format].pack(tiles)
        words.append(packed)
        units.append(sizes)
    sizes = xp.concatenate(units)
    offsets = offsets_of(sizes)
    tables = xp.concatenate([xp.asarray(strips.ravel()), offsets]).astype(np.uint32)
    data = xp.concatenate([*words, tables.view(np.uint16)]).view(np.uint8)
    measures = int(offsets[-1]) * UNIT, int(sizes.max()) * UNIT
    return TilesEncoding(matrix.shape, matrix.precision, data, format, *measures, np.concatenate(zeros))


def _slabs(shape: tuple[int, int]) -> list[range]:
    """Ranges of rows of tiles."""
    row_tiles, k_tiles = tile_counts(shape)
    height = max(SLAB_WEIGHTS // (k_tiles * TILE**2), 1)
    return [range(start, min(start + height, row_tiles)) for start in range(0, row_tiles, height)]


def _gathered(indptr: Array, rows: np.ndarray) -> tuple[Array, Array, Array]:
    """These rows, end to end: their offsets, and each entry's new row and old index. Rows past the end are empty."""
    xp = namespace(indptr)
    starts, ends = indptr[xp.asarray(np.minimum([rows, rows + 1], len(indptr) - 1))]
    offsets = offsets_of(ends - starts)
    owners = owners_of(offsets)
    return offsets, owners, (starts - offsets[:-1])[owners] + xp.arange(len(owners))
