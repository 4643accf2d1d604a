"""The ways to store a tile. Each has an encoder, its inverse, and the CUDA that multiplies by it."""

from gsparse.ops.spmm.tiles.formats.bitmap import pack_bitmap, unpack_bitmap
from gsparse.ops.spmm.tiles.formats.block import pack_block, unpack_block
from gsparse.ops.spmm.tiles.formats.delta import pack_delta, unpack_delta
from gsparse.ops.spmm.tiles.formats.format import Format
from gsparse.ops.spmm.tiles.formats.two_four import TILE_BYTES_2_4, pack_2_4, unpack_2_4

FORMATS = {
    "tile_bitmap": Format(pack_bitmap, unpack_bitmap, "bitmap.cuh"),
    "tile_delta": Format(pack_delta, unpack_delta, "delta.cuh", workspace_bytes=8192),
    "tile_2_4": Format(pack_2_4, unpack_2_4, "two_four.cuh", fixed_bytes=TILE_BYTES_2_4),
    "tile_block": Format(pack_block, unpack_block, "block.cuh"),
}
