"""Cuts a matrix into tiles, a slab of rows at a time, and stores them in a format."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gsparse.kernels.family import Encoding
from gsparse.kernels.tiles.formats import FORMATS
from gsparse.kernels.tiles.formats.format import TILE, UNIT, UNIT_WORDS
from gsparse.matrices.csr import Csr
from gsparse.xp import namespace, offsets_of, owners_of, to_host

SLAB_WEIGHTS = 2**25  # bounds the temporary arrays
STRIPS, STRIP = 4, 16  # a tile takes a strip of rows from each quarter of the matrix: `row_of` in layout.cuh


def tile_counts(shape: tuple[int, int]) -> tuple[int, int]:
    """Down and across. A matrix with a zero dimension has tiles too, so that a kernel writes its zeros."""
    return max(-(-shape[0] // TILE), 1), max(-(-shape[1] // TILE), 1)


@dataclass(frozen=True, eq=False)
class TilesEncoding(Encoding):
    """`data` holds the tiles, row by row, and then their offsets in UNITs, as 32-bit numbers."""

    format: str
    tile_bytes: int  # of all tiles together
    largest_tile: int
    explicit_zeros: np.ndarray  # rows and columns of the entries that the formats leave out. It stays on the host

    def overwritten_by(self, other: Self) -> Self | None:
        """Zeros take no room, so the size depends on the values. Smaller tiles leave a gap before the offsets."""
        if other.tile_bytes > self.tile_bytes or other.largest_tile > self.largest_tile:
            return None
        self.data[: other.tile_bytes] = other.data[: other.tile_bytes]
        self.data[self.tile_bytes :] = other.data[other.tile_bytes :]
        return replace(self, explicit_zeros=other.explicit_zeros)

    def decode(self) -> Csr:
        xp, (rows, cols), (row_tiles, k_tiles) = namespace(self.data), self.shape, tile_counts(self.shape)
        words = self.data[: self.tile_bytes].view(np.uint16)
        offsets = self.data[self.tile_bytes :].view(np.uint32).astype(np.int64)
        pieces = {}
        for slab in _slabs(self.shape):
            bounds = offsets[slab.start * k_tiles : slab.stop * k_tiles + 1]
            stored = words[int(bounds[0]) * UNIT_WORDS : int(bounds[-1]) * UNIT_WORDS]
            tiles = FORMATS[self.format].unpack(stored, bounds - bounds[0]).reshape(-1, k_tiles, STRIPS, STRIP, TILE)
            for strip, start, stop in _strips(slab, row_tiles, rows):
                dense = tiles[:, :, strip].swapaxes(1, 2).reshape(len(slab) * STRIP, -1)[: stop - start, :cols]
                mask = dense != 0
                zeros = self.explicit_zeros[:, (self.explicit_zeros[0] >= start) & (self.explicit_zeros[0] < stop)]
                mask[xp.asarray(zeros[0] - start), xp.asarray(zeros[1])] = True
                pieces[strip, slab.start] = Csr.from_dense(dense, mask, self.precision)
        ordered = [pieces[key] for key in sorted(pieces)]
        indptr = offsets_of(xp.concatenate([xp.diff(piece.indptr) for piece in ordered]))
        values = xp.concatenate([piece.values for piece in ordered]).view(self.precision.storage)
        return Csr(self.shape, indptr, xp.concatenate([piece.indices for piece in ordered]), values, self.precision)


def encode(matrix: Csr, format: str) -> TilesEncoding:
    xp, (row_tiles, k_tiles) = matrix.xp, tile_counts(matrix.shape)
    words, units, zeros = [], [], []
    for slab in _slabs(matrix.shape):
        tiles = xp.zeros((len(slab) * k_tiles, TILE, TILE), np.uint16)
        for strip, start, stop in _strips(slab, row_tiles, matrix.shape[0]):
            piece, row = matrix.row_range(start, stop), xp.arange(stop - start)
            rows, bits = owners_of(piece.indptr), piece.values.view(np.uint16)
            row_starts = (row // STRIP * k_tiles * TILE + strip * STRIP + row % STRIP) * TILE
            tiles.ravel()[row_starts[rows] + piece.indices // TILE * np.int64(TILE**2) + piece.indices % TILE] = bits
            zero = xp.flatnonzero(bits == 0)
            zeros.append(np.stack([to_host(rows[zero]) + start, to_host(piece.indices[zero])]))
        packed, sizes = FORMATS[format].pack(tiles)
        words.append(packed)
        units.append(sizes)
    sizes = xp.concatenate(units)
    offsets = offsets_of(sizes)
    data = xp.concatenate([*words, offsets.astype(np.uint32).view(np.uint16)]).view(np.uint8)
    measures = int(offsets[-1]) * UNIT, int(sizes.max()) * UNIT
    return TilesEncoding(matrix.shape, matrix.precision, data, format, *measures, np.concatenate(zeros, axis=1))


def _slabs(shape: tuple[int, int]) -> list[range]:
    """Ranges of rows of tiles."""
    row_tiles, k_tiles = tile_counts(shape)
    height = max(SLAB_WEIGHTS // (k_tiles * TILE**2), 1)
    return [range(start, min(start + height, row_tiles)) for start in range(0, row_tiles, height)]


def _strips(slab: range, row_tiles: int, rows: int) -> Iterator[tuple[int, int, int]]:
    """Each strip of a slab's tiles, with the matrix's rows that it holds. The first is there even if it holds none."""
    for strip in range(STRIPS):
        start, stop = (min((strip * row_tiles + tile) * STRIP, rows) for tile in (slab.start, slab.stop))
        if start < stop or strip == 0:
            yield strip, start, stop
