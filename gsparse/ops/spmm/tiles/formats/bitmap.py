"""A bit for each weight, then the values. bitmap.cuh explains the order."""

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

HEADER_WORDS = TILE * TILE // 16
# A row is (16 rows, register, lane / 4); a column is (16 columns, quad, lane % 4, half of the register).
_DIGITS = (4, 2, 8, 4, 2, 4, 2)
_QUADS = Order(_DIGITS, (3, 0, 4, 2, 5, 1, 6))
_BITS = Order(_DIGITS, (2, 5, 0, 1, 6, 3, 4))


def pack(tiles: Array) -> tuple[Array, Array]:
    values = back_to_back(_QUADS.of(tiles, TILE * TILE))
    return with_headers(packed_bits(_BITS.of(tiles != 0, TILE * TILE)), values, values != 0)


def unpack(words: Array, offsets: Array) -> Array:
    mask = _BITS.undone(unpacked_bits(headers_of(words, offsets, HEADER_WORDS)), TILE, TILE)
    values = values_after_headers(words, offsets, HEADER_WORDS, back_to_back(_QUADS.of(mask, TILE * TILE)))
    return _QUADS.undone(back_to_back(values), TILE, TILE)


def back_to_back(quads: Array) -> Array:
    """Turns the first register of each quad round, or back again."""
    return quads.reshape(-1, 4).take(namespace(quads).array([1, 0, 2, 3]), axis=1).reshape(quads.shape)
