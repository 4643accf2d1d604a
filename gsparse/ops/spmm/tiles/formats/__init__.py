"""The ways to store a tile. Each has an encoder, its inverse, and the CUDA that multiplies by it."""

from gsparse.ops.spmm.tiles.formats import bitmap, block, delta, two_four
from gsparse.ops.spmm.tiles.formats.format import Format

FORMATS = {
    "tile_bitmap": Format(bitmap.pack, bitmap.unpack, "bitmap.cuh"),
    "tile_delta": Format(delta.pack, delta.unpack, "delta.cuh", workspace_bytes=8192),
    "tile_2_4": Format(two_four.pack, two_four.unpack, "two_four.cuh", fixed_bytes=two_four.TILE_BYTES),
    "tile_block": Format(block.pack, block.unpack, "block.cuh"),
}
