"""Tensor-core kernels for pruned weights in 16 bits. Tiles of 64x64 stay compressed until they reach the registers."""

from gsparse.kernels.family import Family
from gsparse.kernels.tiles.formats import FORMATS
from gsparse.kernels.tiles.plan import TilesPlan
from gsparse.kernels.tiles.space import dominates, least_bytes, shortlist
from gsparse.kernels.tiles.terms import terms

TILES = Family(TilesPlan, tuple(FORMATS), shortlist, terms, dominates, least_bytes=least_bytes, ranks_itself=True)
