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

# ---- tile_bitmap

_BITMAP_HEADER_WORDS = TILE * TILE // 16
# A row is (16 rows, register, lane / 4); a column is (16 columns, quad, lane % 4, half of the register).
_BITMAP_DIGITS = (4, 2, 8, 4, 2, 4, 2)
_BITMAP_QUADS = Order(_BITMAP_DIGITS, (3, 0, 4, 2, 5, 1, 6))
_BITMAP_BITS = Order(_BITMAP_DIGITS, (2, 5, 0, 1, 6, 3, 4))


def pack_bitmap(tiles: Array) -> tuple[Array, Array]:
    """Store a bit for each weight, and then the nonzeros. bitmap.cuh explains the order."""
    values = back_to_back(_BITMAP_QUADS.of(tiles, TILE * TILE))
    return with_headers(packed_bits(_BITMAP_BITS.of(tiles != 0, TILE * TILE)), values, values != 0)


def unpack_bitmap(words: Array, offsets: Array) -> Array:
    mask = _BITMAP_BITS.undone(unpacked_bits(headers_of(words, offsets, _BITMAP_HEADER_WORDS)), TILE, TILE)
    values = values_after_headers(
        words, offsets, _BITMAP_HEADER_WORDS, back_to_back(_BITMAP_QUADS.of(mask, TILE * TILE))
    )
    return _BITMAP_QUADS.undone(back_to_back(values), TILE, TILE)


def back_to_back(quads: Array) -> Array:
    """Swap the two halves of each quad's first register. Doing so twice restores them."""
    return quads.reshape(-1, 4).take(namespace(quads).array([1, 0, 2, 3]), axis=1).reshape(quads.shape)
