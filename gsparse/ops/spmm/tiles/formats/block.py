"""A bit for each block of 4x4, then the blocks that hold anything. block.cuh explains the order."""

from gsparse.core.xp import Array, namespace
from gsparse.ops.spmm.tiles.formats.format import (
    TILE,
    Order,
    headers_of,
    packed_bits,
    unpacked_bits,
    values_after_headers,
    with_headers,
)

# ---- tile_block

BLOCK_SIDE = 4
BLOCK_AREA, _BLOCKS = BLOCK_SIDE**2, (TILE // BLOCK_SIDE) ** 2
_BLOCK_HEADER_WORDS = _BLOCKS // 16
# Rows and columns alike are (fragment, register, quarter, place in the block).
_BLOCK_ORDER = Order((4, 2, 2, BLOCK_SIDE) * 2, (4, 0, 5, 1, 2, 6, 3, 7))


def pack_block(tiles: Array) -> tuple[Array, Array]:
    """Store a bit for each block of 4x4, and then the blocks that are not empty. block.cuh explains the order."""
    blocks = _BLOCK_ORDER.of(tiles, _BLOCKS, BLOCK_AREA)
    filled = blocks.any(axis=2)
    return with_headers(packed_bits(filled), blocks.reshape(-1, TILE * TILE), _for_each_weight(filled))


def unpack_block(words: Array, offsets: Array) -> Array:
    filled = unpacked_bits(headers_of(words, offsets, _BLOCK_HEADER_WORDS))
    return _BLOCK_ORDER.undone(
        values_after_headers(words, offsets, _BLOCK_HEADER_WORDS, _for_each_weight(filled)), TILE, TILE
    )


def _for_each_weight(filled: Array) -> Array:
    return namespace(filled).broadcast_to(filled[:, :, None], (*filled.shape, BLOCK_AREA)).reshape(-1, TILE * TILE)
