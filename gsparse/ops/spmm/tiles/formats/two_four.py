"""Two weights of every four, and which they are, as the sparse tensor cores take them."""

import numpy as np

from gsparse.core.xp import Array, namespace
from gsparse.ops.spmm.tiles.formats.format import TILE, UNIT, Order

VALUE_WORDS = TILE * TILE // 2
TILE_BYTES = 2 * VALUE_WORDS + TILE * TILE // 8
# A row is (16 rows, lower 8, lane / 4); a group of four columns is (32 columns, 16 columns, which of the four).
_VALUES = Order((4, 2, 8, 2, 2, 4, 2), (3, 0, 2, 5, 4, 1, 6))
COLUMNS = Order((4, 2, 8, 2, 2, 4), (2, 3, 4, 0, 1, 5))


def pack(tiles: Array) -> tuple[Array, Array]:
    xp = namespace(tiles)
    pairs, first, second = chosen(tiles)
    values = _VALUES.of(pairs, VALUE_WORDS)
    nibbles = COLUMNS.of(first | second << 2, 2)
    columns = (nibbles[:, 0] | nibbles[:, 1] << 4).view(np.uint16).reshape(len(tiles), -1)
    return xp.concatenate([values, columns], axis=1).ravel(), xp.full(len(tiles), TILE_BYTES // UNIT)


def unpack(words: Array, offsets: Array) -> Array:
    xp = namespace(words)
    stored = words.reshape(-1, TILE_BYTES // 2)
    values, columns = _VALUES.undone(stored[:, :VALUE_WORDS], 2), stored[:, VALUE_WORDS:].ravel().view(np.uint8)
    nibbles = COLUMNS.undone(xp.stack([columns & 15, columns >> 4], axis=1), 1)
    return placed(values, nibbles & 3, nibbles >> 2)


def chosen(tiles: Array) -> tuple[Array, Array, Array]:
    """For each group of four: the two weights to keep, the place of the first, and that of the second."""
    xp = namespace(tiles)
    a, b, c, d = (tiles.reshape(-1, 4)[:, i] for i in range(4))
    # The two places must rise, so a lone weight is paired with a zero on the side that has room.
    first = xp.where(a != 0, np.uint8(0), xp.where(b != 0, np.uint8(1), np.uint8(2)))
    second = xp.where((a != 0) & (b != 0), np.uint8(1), xp.where((first < 2) & (c != 0), np.uint8(2), np.uint8(3)))
    pairs = [xp.where(first == 0, a, xp.where(first == 1, b, c)), xp.where(second == 1, b, xp.where(second == 2, c, d))]
    return xp.stack(pairs, axis=1), first, second


def placed(pairs: Array, first: Array, second: Array) -> Array:
    """The inverse of `chosen`, with the places as columns."""
    places = namespace(pairs).arange(4, dtype=np.uint8)
    return (pairs[:, :1] * (first == places) | pairs[:, 1:] * (second == places)).reshape(-1, TILE, TILE)
