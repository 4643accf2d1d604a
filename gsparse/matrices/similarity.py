"""Orders a matrix's rows so that neighbours share columns."""

import hashlib
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from gsparse.files import cache_folder, replacing
from gsparse.matrices.csr import Csr
from gsparse.xp import Array, distinct, namespace, offsets_of, owners_of

LEVELS = 3  # so aligned groups of 2, 4 and 8 rows are alike
HASHES = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F)
MATCHING_ROUNDS = 6
COLUMN_BITS = 31
STORED_FROM = 100_000  # nonzeros and rows. A CPU takes seconds for a million, a GPU some milliseconds

_orders: weakref.WeakKeyDictionary[Csr, Array] = weakref.WeakKeyDictionary()


def similar_order(matrix: Csr) -> Array:
    """An order of the rows that depends on the pattern alone."""
    if matrix not in _orders:
        slow = matrix.xp is np and matrix.nnz + matrix.shape[0] >= STORED_FROM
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
    with suppress(OSError), replacing(cache_folder("orders") / key.hexdigest()) as draft:
        draft.write_bytes(seal(order.tobytes()) + order.tobytes())
    return order


def _order(matrix: Csr) -> Array:
    """Pairs rows, then those pairs, and so on. Groups keep the order of their first rows, and so their locality."""
    xp = matrix.xp
    groups, left_over = xp.arange(matrix.shape[0])[:, None], list[Array]()
    entries = owners_of(matrix.indptr) << COLUMN_BITS | matrix.indices
    for _ in range(LEVELS if matrix.nnz else 0):
        paired, even = _pairs(entries, len(groups)), len(groups) // 2 * 2
        left_over.insert(0, groups[paired[even:]].ravel())
        groups = groups[paired[:even]].reshape(even // 2, 2 * groups.shape[1])
        pair = xp.argsort(paired)[entries >> COLUMN_BITS] // 2
        entries = distinct((pair << COLUMN_BITS | entries % 2**COLUMN_BITS)[pair < len(groups)])
    return xp.concatenate([groups.ravel(), *left_over])


def _pairs(entries: Array, rows: int) -> Array:
    """An order in which rows 2 i and 2 i + 1 share many columns. `entries` are sorted keys of row and column."""
    xp = namespace(entries)
    everyone = xp.arange(rows)
    if rows < 3 or len(entries) == 0:
        return everyone
    row, column = entries >> COLUMN_BITS, entries % 2**COLUMN_BITS
    indptr = xp.searchsorted(row, xp.arange(rows + 1))

    # The candidates are neighbours in the matrix, and neighbours in each order of their min-hashes.
    orders = [everyone, *_min_hash_orders(row, column, rows)]
    shared = []
    for order in orders:
        following = xp.full(rows, rows)
        following[order[:-1]] = order[1:]
        probes = following[row] << COLUMN_BITS | column
        found = entries[xp.searchsorted(entries[:-1], probes)] == probes
        shared.append(xp.diff(offsets_of(found)[indptr])[order[:-1]])
    ends = xp.concatenate([xp.stack([order[:-1], order[1:]]) for order in orders], axis=1)
    partner = _matching(ends, xp.concatenate(shared), rows)

    alone = xp.flatnonzero(partner == everyone)
    partner[alone[1::2]] = alone[:-1:2]
    leader = xp.minimum(partner, everyone)
    leader[alone[len(alone) // 2 * 2 :]] = rows
    return xp.argsort(leader, kind="stable")


def _min_hash_orders(row: Array, column: Array, rows: int) -> list[Array]:
    """Two rows have the same smallest hash of a column about as often as a column of either is in both."""
    xp, digits = namespace(row), []
    for factor in HASHES:
        hashes = (column.astype(np.uint32) + np.uint32(1)) * np.uint32(factor)
        smallest = xp.full(rows, 2**32 - 1, np.uint32)
        xp.minimum.at(smallest, row, (hashes ^ hashes >> np.uint32(15)) * np.uint32(factor))
        digits.append(smallest.astype(np.uint64) % np.uint64(65521))
    key = sum(digit << np.uint64(16 * place) for place, digit in enumerate(digits))
    turns = [key, *(key << np.uint64(bits) | key >> np.uint64(64 - bits) for bits in (16, 32, 48))]
    return [xp.argsort(turn, kind="stable") for turn in turns]


def _matching(ends: Array, shared: Array, rows: int) -> Array:
    """Each row's partner, or itself. In each round, the edges that are the heaviest at both their ends are taken."""
    xp, edges = namespace(shared), len(shared)
    # Ties go to every other edge of a chain, and then to the earlier edge, so that a round settles a whole chain.
    edge = xp.arange(edges)
    weights = ((2 * shared + (edge % (rows - 1) + 1) % 2) * edges + (edges - edge)) * (shared > 0)
    weights, partner = weights.astype(np.uint64), xp.arange(rows)
    for _ in range(MATCHING_ROUNDS):
        heaviest = xp.ones(rows, np.uint64)
        for end in ends:
            xp.maximum.at(heaviest, end, weights)
        taken = ends[:, (heaviest[ends] == weights).all(axis=0) & (weights > 1)]
        partner[taken] = taken[::-1]
        weights = weights * (partner[ends] == ends).all(axis=0)
    return partner
