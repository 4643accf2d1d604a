"""Tensor-core kernels for pruned weights in 16 bits. Tiles of 64x64 stay compressed until they reach the registers."""

from gsparse.ops.spmm.base import SpmmFamily
from gsparse.ops.spmm.tiles.formats import FORMATS
from gsparse.ops.spmm.tiles.plan import TilesPlan
from gsparse.ops.spmm.tiles.space import least_bytes, shortlist, terms

TILES = SpmmFamily(
    "tiles",
    TilesPlan,
    tuple(FORMATS),
    shortlist,
    terms,
    least_bytes,
    ranks_itself=True,
    compact=True,
    stores_zeros=True,
    holds_quantised=True,
)
