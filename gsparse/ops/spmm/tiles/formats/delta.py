"""Each bank of shared memory lists its weights by their distances. delta.cuh explains the order."""

import numpy as np

from gsparse.core.xp import Array, counts_to_offsets, expand_offsets, namespace
from gsparse.ops.spmm.tiles.formats.format import TILE, UNIT, UNIT_WORDS, headers_of

# ---- tile_delta

BANKS, PLACES = 32, 2 * TILE  # A place is a row, and a half of the bank's word in that row.
GROUP, MAX_DISTANCE = 6, 15
DISTANCE_SHIFTS, HALF_SHIFTS = (0, 8, 16, 4, 12, 20), tuple(range(24, 30))
HEADER_UNITS = BANKS // UNIT


def _weights_by_bank() -> np.ndarray:
    """Return the index in a tile of the weight at each bank and place. It inverts `swizzled` in layout.cuh."""
    bank, row, half = np.ix_(range(BANKS), range(TILE), range(2))
    return (row * TILE + (bank // 4 ^ row % 8) * 8 + bank % 4 * 2 + half).ravel()


def pack_delta(tiles: Array) -> tuple[Array, Array]:
    """Store each bank's nonzeros with their distances from one another. delta.cuh explains the order."""
    xp = namespace(tiles)
    by_bank = tiles.reshape(len(tiles), -1).take(xp.asarray(_weights_by_bank()), axis=1).ravel()
    where = xp.flatnonzero(by_bank)
    bank, place = xp.divmod(where, PLACES)
    # It counts rows, from row 0.
    distance = xp.minimum(xp.diff(where // 2, prepend=xp.zeros(1, where.dtype)), place // 2)

    # Zeros bridge the gaps that four bits cannot. Each bank's entries then fill whole groups.
    bridges = xp.maximum(distance - 1, 0) // MAX_DISTANCE
    entry_offsets = counts_to_offsets(bridges + 1)
    first_weight = xp.searchsorted(where, xp.arange(len(tiles) * BANKS + 1) * PLACES)
    entries = xp.diff(entry_offsets[first_weight])
    rounds = -(-entries // GROUP)
    group_offsets = counts_to_offsets(rounds)
    slot = entry_offsets[1:] - 1 + (GROUP * group_offsets[1:] - entry_offsets[first_weight[1:]])[bank]
    owner = expand_offsets(group_offsets)
    round_index = xp.arange(len(owner)) - group_offsets[owner]

    # The padding comes first, so that a weight in the bank's first place overwrites it.
    padding = (GROUP * (round_index - rounds[owner]) + entries[owner])[:, None] + xp.arange(GROUP) < 0
    values, halves = xp.zeros(padding.shape, np.uint16), xp.zeros(padding.shape, np.uint32)
    distances = xp.where(padding, np.uint32(0), np.uint32(MAX_DISTANCE))
    values.ravel()[slot], halves.ravel()[slot] = by_bank[where], (place % 2).astype(np.uint32)
    distances.ravel()[slot] = (distance - bridges * MAX_DISTANCE).astype(np.uint32)
    fields = distances << xp.array(DISTANCE_SHIFTS, np.uint32) | halves << xp.array(HALF_SHIFTS, np.uint32)

    rounds = rounds.reshape(-1, BANKS)
    units = HEADER_UNITS + rounds.sum(axis=1)
    offsets = counts_to_offsets(units)
    words = xp.zeros((int(offsets[-1]), UNIT_WORDS), np.uint16)
    headers = rounds.astype(np.uint8).view(np.uint16).reshape(-1, HEADER_UNITS, UNIT_WORDS)
    words[offsets[:-1, None] + xp.arange(HEADER_UNITS)] = headers
    groups = xp.concatenate([values, fields.sum(axis=1, dtype=np.uint32).view(np.uint16).reshape(-1, 2)], axis=1)
    words[_units_of_groups(rounds, owner, round_index)] = groups
    return words.ravel(), units


def unpack_delta(words: Array, offsets: Array) -> Array:
    xp = namespace(words)
    rounds = headers_of(words, offsets, BANKS // 2).view(np.uint8).astype(np.int64)
    group_offsets = counts_to_offsets(rounds.ravel())
    owner = expand_offsets(group_offsets)
    round_index = xp.arange(len(owner)) - group_offsets[owner]
    groups = words.reshape(-1, UNIT_WORDS)[_units_of_groups(rounds, owner, round_index)]
    fields = groups[:, GROUP].astype(np.int64) | groups[:, GROUP + 1].astype(np.int64) << 16
    travelled = counts_to_offsets((fields[:, None] >> xp.array(DISTANCE_SHIFTS) & MAX_DISTANCE).ravel())
    rows = travelled[1:].reshape(-1, GROUP) - travelled[GROUP * group_offsets[owner]][:, None]
    places = owner[:, None] * PLACES + 2 * rows + (fields[:, None] >> xp.array(HALF_SHIFTS) & 1)
    by_bank = xp.zeros(len(rounds) * TILE * TILE, np.uint16)
    values = groups[:, :GROUP]
    by_bank[places[values != 0]] = values[values != 0]
    in_place = xp.asarray(np.argsort(_weights_by_bank()))
    return by_bank.reshape(len(rounds), -1).take(in_place, axis=1).reshape(-1, TILE, TILE)


def _units_of_groups(rounds: Array, owner: Array, round_index: Array) -> Array:
    """Return each group's offset in UNITs, given its bank and its round. The order is [tile][round][bank]."""
    xp = namespace(rounds)
    taken = xp.arange(int(rounds.max()))[:, None] < rounds[:, None, :]
    tile, bank = xp.divmod(owner, BANKS)
    earlier = counts_to_offsets(taken.ravel())[(tile * taken.shape[1] + round_index) * BANKS + bank]
    return earlier + HEADER_UNITS * (tile + 1)
