"""Tensor-core kernels for pruned weights in 16 bits. Tiles of 64x64 stay compressed until they reach the registers."""

from gsparse.ops.spmm.family import Family
from gsparse.ops.spmm.tiles.formats import FORMATS
from gsparse.ops.spmm.tiles.plan import TilesPlan
from gsparse.ops.spmm.tiles.space import dominates, least_bytes, shortlist
from gsparse.ops.spmm.tiles.terms import terms

TILES = Family(TilesPlan, tuple(FORMATS), shortlist, terms, dominates, least_bytes=least_bytes, ranks_itself=True)
