"""What a format is, and the array steps that several share. A tile is 64x64 weights, as their 16 bits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gsparse.core.xp import Array, counts_to_offsets, namespace

TILE = 64
UNIT = 16  # A stored tile is a multiple of so many bytes, as copies to shared memory are.
UNIT_WORDS = UNIT // 2


@dataclass(frozen=True)
class Format:
    """One way to store tiles: an encoder, its inverse, and the CUDA template that decodes it in a kernel."""

    # It turns tiles into their 16-bit words, end to end, and each tile's size in UNITs.
    pack: Callable[[Array], tuple[Array, Array]]
    unpack: Callable[[Array, Array], Array]  # It turns those words, and each tile's offset in UNITs, into tiles.
    template: str
    fixed_bytes: int = 0  # The size of every tile, or 0 if the sizes differ.
    workspace_bytes: int = 0  # The shared memory that each warp needs to decode a tile.


class Order(NamedTuple):
    """A permutation of a tile's weights. Rows and columns are split into `digits`, which are transposed by `axes`."""

    digits: tuple[int, ...]
    axes: tuple[int, ...]

    def of(self, tiles: Array, *shape: int) -> Array:
        return tiles.reshape(-1, *self.digits).transpose(0, *(1 + axis for axis in self.axes)).reshape(-1, *shape)

    def undone(self, ordered: Array, *shape: int) -> Array:
        inverse = Order(tuple(self.digits[axis] for axis in self.axes), tuple(np.argsort(self.axes).tolist()))
        return inverse.of(ordered, *shape)


def packed_bits(flags: Array) -> Array:
    """Pack each row's flags into 16-bit words, lowest bit first."""
    bits = namespace(flags).packbits(flags.ravel(), bitorder="little")
    return bits.view(np.uint16).reshape(len(flags), -1)


def unpacked_bits(words: Array) -> Array:
    flags = namespace(words).unpackbits(words.ravel().view(np.uint8), bitorder="little")
    return flags.view(bool).reshape(len(words), -1)


def with_headers(headers: Array, values: Array, keep: Array) -> tuple[Array, Array]:
    """Store each tile as its header and then the values to keep, padded to a UNIT. Return the words and the sizes."""
    xp = namespace(values)
    count = keep.sum(axis=1, dtype=np.int32)
    padding = xp.arange(UNIT_WORDS) < (-count % UNIT_WORDS)[:, None]
    words = xp.concatenate([headers, values, xp.zeros(padding.shape, np.uint16)], axis=1)
    kept = xp.concatenate([xp.ones(headers.shape, bool), keep, padding], axis=1)
    return words[kept], (headers.shape[1] + count + UNIT_WORDS - 1) // UNIT_WORDS


def headers_of(words: Array, offsets: Array, length: int) -> Array:
    """Return the first `length` words of each stored tile."""
    return words[offsets[:-1, None] * UNIT_WORDS + namespace(words).arange(length)]


def values_after_headers(words: Array, offsets: Array, length: int, keep: Array) -> Array:
    """Undo `with_headers`, given which values were kept."""
    xp = namespace(words)
    tile, place = xp.nonzero(keep)
    shift = offsets[:-1] * UNIT_WORDS + length - counts_to_offsets(keep.sum(axis=1))[:-1]
    values = xp.zeros(keep.shape, np.uint16)
    values[tile, place] = words[shift[tile] + xp.arange(len(tile))]
    return values
