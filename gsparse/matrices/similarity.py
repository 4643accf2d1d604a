"""Orders a matrix's rows so that neighbours share columns."""

import hashlib
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from gsparse.core.cache import cache_folder
from gsparse.core.files import atomic_path
from gsparse.core.xp import Array, copy_into, counts_to_offsets, move_to, namespace
from gsparse.matrices.csr import Csr
from gsparse.matrices.workspace import COLUMN_BITS, Pattern, key_columns

LEVELS = 3  # so aligned groups of 2, 4 and 8 rows are alike
HASHES = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F)
MATCHING_ROUNDS = 6
ROW_BYTES, ENTRY_BYTES = 150, 56  # The temporary arrays take this much for each row, and for each entry of a slab.
STORED_FROM = 100_000  # nonzeros and rows. A CPU takes seconds for a million, a GPU some milliseconds

_orders: weakref.WeakKeyDictionary[Csr, Array] = weakref.WeakKeyDictionary()


def similar_order(matrix: Csr) -> Array:
    """An order of the rows that depends on the pattern alone."""
    if matrix not in _orders:
        slow = matrix.workspace.xp is np and matrix.nnz + matrix.shape[0] >= STORED_FROM
        _orders[matrix] = _stored_order(matrix) if slow else _order(matrix)
    return _orders[matrix]


def _stored_order(matrix: Csr) -> np.ndarray:
    """From the cache if that has it. No other permutation will do: new values must go where the old ones went."""
    key = hashlib.sha256(Path(__file__).read_bytes() + matrix.pattern_digest.encode())

    def seal(order: bytes) -> bytes:
        return hashlib.sha256(key.digest() + order).digest()

    with suppress(OSError):
        entry = (cache_folder("orders") / key.hexdigest()).read_bytes()
        if entry[: key.digest_size] == seal(stored := entry[key.digest_size :]):
            return np.frombuffer(stored, np.int64).copy()
    order = _order(matrix)
    with suppress(OSError), atomic_path(cache_folder("orders") / key.hexdigest()) as draft:
        draft.write_bytes(seal(order.tobytes()) + order.tobytes())
    return order


class _Edges(NamedTuple):
    """Pairs of rows that share columns. No two have the same weight."""

    first: Array
    second: Array
    weights: Array

    def where(self, mask: Array) -> "_Edges":
        kept = namespace(mask).flatnonzero(mask)
        return _Edges(*(each[kept] for each in self))


def _order(matrix: Csr) -> Array:
    """Pairs rows, then those pairs, and so on. Groups keep the order of their first rows, and so their locality."""
    xp, pattern = matrix.workspace.library_for(matrix.shape[0] * ROW_BYTES), matrix.pattern()
    groups, left_over = xp.arange(matrix.shape[0], dtype=np.int32)[:, None], list[Array]()
    for level in range(LEVELS if matrix.nnz else 0):
        paired, even = _pairs(pattern, xp), len(groups) // 2 * 2
        left_over.insert(0, groups[paired[even:]].ravel())
        groups = groups[paired[:even]].reshape(even // 2, 2 * groups.shape[1])
        if level + 1 < LEVELS:
            pattern = _merged(pattern, paired[:even], matrix.xp)
    return move_to(xp.concatenate([groups.ravel(), *left_over]).astype(np.int64), matrix.xp)


def _merged(pattern: Pattern, paired: Array, xp: ModuleType) -> Pattern:
    """A row for each pair, with the columns of both."""
    indptr, indices, filled = xp.zeros(len(paired) // 2 + 1, np.int64), xp.empty(pattern.nnz, np.int32), 0
    for slab in pattern.slabs(paired, ENTRY_BYTES, height=2):
        offsets, keys = slab.unions(2)
        copy_into(indptr[slab.rows.start // 2 : slab.rows.stop // 2 + 1], offsets + filled)
        copy_into(indices[filled : filled + len(keys)], key_columns(keys))
        filled += len(keys)
    return Pattern(indptr, indices[:filled], pattern.workspace)


def _pairs(pattern: Pattern, xp: ModuleType) -> Array:
    """An order in which rows 2 i and 2 i + 1 share many columns."""
    rows = pattern.rows
    everyone = xp.arange(rows, dtype=np.int32)
    if rows < 3 or pattern.nnz == 0:
        return everyone

    # The candidates are neighbours in the matrix, and neighbours in each order of their min-hashes.
    edges = [_edges(_shared(pattern, None, xp), everyone, 0)]
    for number, order in enumerate(_min_hash_orders(pattern, xp), 1):
        edges.append(_edges(_shared(pattern, order, xp), order, number))
    if rows <= pattern.workspace.items(3 * ROW_BYTES):  # One list takes the fewest launches.
        edges = [_Edges(*map(xp.concatenate, zip(*edges, strict=True)))]
    partner = _matching(edges, everyone)

    alone = xp.flatnonzero(partner == everyone)
    partner[alone[1::2]] = everyone[alone[:-1:2]]
    partner[alone[:-1:2]] = everyone[alone[1::2]]
    leaders = everyone[everyone < partner]
    return xp.concatenate([xp.stack([leaders, partner[leaders]], axis=1).ravel(), everyone[everyone == partner]])


def _min_hash_orders(pattern: Pattern, xp: ModuleType) -> Iterator[Array]:
    """Two rows have the same smallest hash of a column about as often as a column of either is in both."""
    digits = xp.empty((len(HASHES), pattern.rows), np.uint16)
    for slab in pattern.slabs(None, ENTRY_BYTES):
        columns = slab.columns.astype(np.uint32) + np.uint32(1)
        for digit, factor in zip(digits, HASHES, strict=True):
            hashes = columns * np.uint32(factor)
            smallest = slab.xp.full(len(slab.offsets) - 1, 2**32 - 1, np.uint32)
            if len(columns):
                slab.xp.minimum.at(smallest, slab.owners, (hashes ^ hashes >> np.uint32(15)) * np.uint32(factor))
            copy_into(digit[slab.rows], (smallest % np.uint32(65521)).astype(np.uint16))
    del slab, columns, hashes

    # A radix sort orders the rows by all digits. Each further pass makes the least significant digit the first.
    order, orders = xp.arange(pattern.rows, dtype=np.int32), []
    for turn in range(2 * len(HASHES) - 1):
        order = order[xp.argsort(digits[turn % len(HASHES)][order], kind="stable")]
        orders += [order] * (turn >= len(HASHES) - 1)
    yield orders.pop(0)
    while orders:
        yield orders.pop()


def _shared(pattern: Pattern, order: Array | None, xp: ModuleType) -> Array:
    """For each row in this order but the last, the number of columns that it shares with the next."""
    shared = xp.empty(pattern.rows - 1, np.int64)
    for slab in pattern.slabs(order, ENTRY_BYTES, overlap=1):
        keys = slab.keys()
        probes = keys + 2**COLUMN_BITS
        found = keys[slab.xp.searchsorted(keys[:-1], probes)] == probes if len(keys) > 1 else probes < 0
        before = counts_to_offsets(found)[slab.offsets[:-1]]
        copy_into(shared[slab.rows.start : slab.rows.stop - 1], before[1:] - before[:-1])
        del keys, probes, found
    return shared


def _edges(shared: Array, order: Array, number: int) -> _Edges:
    """Ties go to every other edge of a chain, and then to the earlier edge, so that a round settles a whole chain."""
    place, count = namespace(shared).flatnonzero(shared), (len(HASHES) + 1) * len(shared)
    weights = (2 * shared[place] + (place + 1) % 2) * count + (count - number * len(shared) - place)
    return _Edges(order[place], order[1:][place], weights.view(np.uint64))


def _matching(edges: list[_Edges], everyone: Array) -> Array:
    """Each row's partner, or itself. In each round, the edges that are the heaviest at both their ends are taken."""
    xp, partner = namespace(everyone), everyone.copy()
    for _ in range(MATCHING_ROUNDS):
        edges[:] = [each for each in edges if len(each.weights)]
        if not edges:
            break
        heaviest = xp.zeros(len(everyone), np.uint64)
        for first, second, weights in edges:
            xp.maximum.at(heaviest, first, weights)
            xp.maximum.at(heaviest, second, weights)
        for each in edges:
            taken = each.where((heaviest[each.first] == each.weights) & (heaviest[each.second] == each.weights))
            partner[taken.first], partner[taken.second] = taken.second, taken.first
        free = partner == everyone
        for index, each in enumerate(edges):
            edges[index] = each.where(free[each.first] & free[each.second])
    return partner
