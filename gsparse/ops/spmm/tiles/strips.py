"""Which rows share a tile. Rows of tiles are dealt to blocks by their number, so all should be equally full."""

import numpy as np

from gsparse.core.xp import Array, to_host
from gsparse.ops.spmm.tiles.formats.format import TILE

STRIPS, STRIP = 4, 16  # A tile's rows are STRIPS strips of STRIP neighbouring rows.
_SWEEPS = 3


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
