"""Which rows share a tile. Rows of tiles are dealt to blocks by their number, so all should be equally full."""

import numpy as np

from gsparse.core.xp import Array, to_host
from gsparse.ops.spmm.tiles.formats.format import TILE

STRIPS, STRIP = 4, 16  # a tile's rows are so many strips of so many neighbours
_SWEEPS = 3


def balanced_strips(indptr: Array) -> np.ndarray:
    """For each row of tiles, the first rows of its strips. Those past the matrix's end are empty."""
    rows = len(indptr) - 1
    bounds = np.arange(max(-(-rows // TILE), 1) * STRIPS + 1) * STRIP
    nonzeros = np.diff(to_host(indptr)[np.minimum(bounds, rows)])
    strips = np.argsort(nonzeros, kind="stable").reshape(-1, STRIPS)
    # Deal each of the four places again: its lightest strip goes where the other three weigh most.
    for place in list(range(STRIPS)) * _SWEEPS:
        weights = nonzeros[strips]
        heaviest_first = np.argsort(weights[:, place] - weights.sum(axis=1), kind="stable")
        strips[heaviest_first, place] = strips[np.argsort(weights[:, place], kind="stable"), place]
    # With the light strips outside, tile_delta has the fewest long gaps to bridge.
    light_outside = np.argsort(nonzeros[strips], axis=1, kind="stable")[:, [1, 3, 2, 0]]
    return np.take_along_axis(strips, light_outside, axis=1) * STRIP


def rows_of(strips: np.ndarray) -> np.ndarray:
    """The matrix's rows, in the order in which the tiles hold them."""
    return (strips.reshape(-1, 1) + np.arange(STRIP)).ravel()
