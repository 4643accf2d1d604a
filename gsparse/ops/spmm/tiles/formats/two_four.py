"""Two weights of every four, and which they are, as the sparse tensor cores take them."""

import numpy as np

from gsparse.core.xp import Array, namespace
from gsparse.ops.spmm.tiles.formats.format import TILE, UNIT, Order

# ---- tile_2_4

VALUE_WORDS_2_4 = TILE * TILE // 2
TILE_BYTES_2_4 = 2 * VALUE_WORDS_2_4 + TILE * TILE // 8
# A row is (16 rows, lower 8, lane / 4); a group of four columns is (32 columns, 16 columns, which of the four).
_VALUES_2_4 = Order((4, 2, 8, 2, 2, 4, 2), (3, 0, 2, 5, 4, 1, 6))
METADATA_2_4 = Order((4, 2, 8, 2, 2, 4), (2, 3, 4, 0, 1, 5))


def pack_2_4(tiles: Array) -> tuple[Array, Array]:
    """Store two weights of every four, and then their columns, in the order of the operands of mma.sp."""
    xp = namespace(tiles)
    pairs, first, second = compress_2_4(tiles)
    values = _VALUES_2_4.of(pairs, VALUE_WORDS_2_4)
    nibbles = METADATA_2_4.of(first | second << 2, 2)
    columns = (nibbles[:, 0] | nibbles[:, 1] << 4).view(np.uint16).reshape(len(tiles), -1)
    return xp.concatenate([values, columns], axis=1).ravel(), xp.full(len(tiles), TILE_BYTES_2_4 // UNIT)


def unpack_2_4(words: Array, offsets: Array) -> Array:
    xp = namespace(words)
    stored = words.reshape(-1, TILE_BYTES_2_4 // 2)
    values, columns = (
        _VALUES_2_4.undone(stored[:, :VALUE_WORDS_2_4], 2),
        stored[:, VALUE_WORDS_2_4:].ravel().view(np.uint8),
    )
    nibbles = METADATA_2_4.undone(xp.stack([columns & 15, columns >> 4], axis=1), 1)
    return decompress_2_4(values, nibbles & 3, nibbles >> 2)


def compress_2_4(tiles: Array) -> tuple[Array, Array, Array]:
    """Return, for each group of four, the two weights to keep, the column of the first, and that of the second."""
    xp = namespace(tiles)
    a, b, c, d = (tiles.reshape(-1, 4)[:, i] for i in range(4))
    # The two places must rise, so a lone weight is paired with a zero on the side that has room.
    first = xp.where(a != 0, np.uint8(0), xp.where(b != 0, np.uint8(1), np.uint8(2)))
    second = xp.where((a != 0) & (b != 0), np.uint8(1), xp.where((first < 2) & (c != 0), np.uint8(2), np.uint8(3)))
    pairs = [xp.where(first == 0, a, xp.where(first == 1, b, c)), xp.where(second == 1, b, xp.where(second == 2, c, d))]
    return xp.stack(pairs, axis=1), first, second


def decompress_2_4(pairs: Array, first: Array, second: Array) -> Array:
    """Undo `compress_2_4`. `first` and `second` are column vectors."""
    places = namespace(pairs).arange(4, dtype=np.uint8)
    return (pairs[:, :1] * (first == places) | pairs[:, 1:] * (second == places)).reshape(-1, TILE, TILE)
