"""Decides which rows share a tile, and measures the properties of a pattern that the choice of a format needs."""

import math

import numpy as np

from gsparse.core.xp import Array, move_to, sorted_unique, to_host
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.base import once_per_matrix
from gsparse.ops.spmm.tiles.formats import BLOCK_AREA, BLOCK_SIDE, TILE

STRIPS, STRIP = 4, 16  # A tile's rows are STRIPS strips of STRIP neighbouring rows.
_SWEEPS = 3
ENTRY_BYTES = 48  # The temporary arrays take this much for each entry of a slab.


def tile_counts(shape: tuple[int, int]) -> tuple[int, int]:
    """Return the tiles down and across. A matrix with a zero dimension has one too, so that zeros get written."""
    return max(-(-shape[0] // TILE), 1), max(-(-shape[1] // TILE), 1)


def balanced_strips(indptr: Array) -> np.ndarray:
    """Group strips into equally full rows of tiles, and return the first row of each strip.

    Blocks get equal numbers of tiles, so this balances their work. Strips past the matrix's end are empty.
    """
    rows = len(indptr) - 1
    bounds = np.arange(max(-(-rows // TILE), 1) * STRIPS + 1) * STRIP
    nonzeros = np.diff(to_host(indptr)[np.minimum(bounds, rows)])
    strips = np.argsort(nonzeros, kind="stable").reshape(-1, STRIPS)
    # Reassign each of the four places in turn: its lightest strip goes where the other three weigh most.
    for place in list(range(STRIPS)) * _SWEEPS:
        weights = nonzeros[strips]
        heaviest_first = np.argsort(weights[:, place] - weights.sum(axis=1), kind="stable")
        strips[heaviest_first, place] = strips[np.argsort(weights[:, place], kind="stable"), place]
    # With the light strips outside, tile_delta has the fewest long gaps to bridge.
    light_outside = np.argsort(nonzeros[strips], axis=1, kind="stable")[:, [1, 3, 2, 0]]
    return np.take_along_axis(strips, light_outside, axis=1) * STRIP


def rows_of(strips: np.ndarray) -> np.ndarray:
    """Return the matrix's rows, in the order in which the tiles hold them."""
    return (strips.reshape(-1, 1) + np.arange(STRIP)).ravel()


@once_per_matrix
def crowded_group(matrix: Csr) -> tuple[int, int] | None:
    """Return the row and first column of a group of four that holds more than two nonzeros, or None for 2:4."""
    for slab in matrix.pattern().slabs(None, ENTRY_BYTES):
        groups = slab.keys() // 4
        crowded = groups[2:] == groups[:-2]
        if crowded.any():
            entry = crowded.argmax().reshape(1)
            return slab.rows.start + int(slab.owners[entry][0]), int(slab.columns[entry][0]) // 4 * 4
    return None


@once_per_matrix
def block_fill(matrix: Csr) -> float:
    """Return the density of those blocks of 4x4 that are not empty."""
    slabs = matrix.pattern().slabs(None, ENTRY_BYTES, BLOCK_SIDE)
    used = sum(len(sorted_unique(slab.keys(BLOCK_SIDE) // BLOCK_SIDE)) for slab in slabs)
    return matrix.nnz / max(used * BLOCK_AREA, 1)


@once_per_matrix
def fullest_tile(matrix: Csr) -> int:
    """Return the greatest number of nonzeros in any tile."""
    xp, counts = matrix.workspace.xp, tile_counts(matrix.shape)
    first_tiles = np.argsort(balanced_strips(matrix.indptr), axis=None) // STRIPS * counts[1]  # Each strip has one.
    nonzeros = xp.zeros(math.prod(counts), np.int32)
    for slab in matrix.pattern().slabs(None, ENTRY_BYTES, STRIP):
        own = slab.xp.asarray(first_tiles[slab.rows.start // STRIP : -(-slab.rows.stop // STRIP)])
        if len(slab.columns):
            xp.add.at(nonzeros, move_to(own[slab.owners // STRIP] + slab.columns // TILE, xp), np.int32(1))
    return int(nonzeros.max())
