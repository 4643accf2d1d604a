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

SIDE = 4
AREA, BLOCKS = SIDE**2, (TILE // SIDE) ** 2
HEADER_WORDS = BLOCKS // 16
# Rows and columns alike are (fragment, register, quarter, place in the block).
_ORDER = Order((4, 2, 2, SIDE) * 2, (4, 0, 5, 1, 2, 6, 3, 7))


def pack(tiles: Array) -> tuple[Array, Array]:
    blocks = _ORDER.of(tiles, BLOCKS, AREA)
    filled = blocks.any(axis=2)
    return with_headers(packed_bits(filled), blocks.reshape(-1, TILE * TILE), _for_each_weight(filled))


def unpack(words: Array, offsets: Array) -> Array:
    filled = unpacked_bits(headers_of(words, offsets, HEADER_WORDS))
    return _ORDER.undone(values_after_headers(words, offsets, HEADER_WORDS, _for_each_weight(filled)), TILE, TILE)


def _for_each_weight(filled: Array) -> Array:
    return namespace(filled).broadcast_to(filled[:, :, None], (*filled.shape, AREA)).reshape(-1, TILE * TILE)
