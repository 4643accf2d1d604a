// A bitonic sort in registers. Each thread holds KEYS neighbouring keys, so most steps need no shuffle.
constexpr u32 KEYS = ENTRIES / TEAM;

// Orders each key i with key i ^ Mask, where Top is the mask's highest bit.
template <u32 Mask, u32 Top> DEVICE void order_pairs(u32 (&keys)[KEYS], u32* spare) {
  constexpr u32 OTHER_THREAD = Mask / KEYS, OTHER_KEY = Mask % KEYS;
  u32 others[KEYS];
  if constexpr (OTHER_THREAD >= 32) {
    UNROLL for (u32 k = 0; k < KEYS; k++) spare[k * TEAM + member()] = keys[k];
    sync_block();
    UNROLL for (u32 k = 0; k < KEYS; k++) others[k] = spare[(k ^ OTHER_KEY) * TEAM + (member() ^ OTHER_THREAD)];
    sync_block();
  } else {
    UNROLL for (u32 k = 0; k < KEYS; k++) others[k] = OTHER_THREAD ? shuffle_xor(keys[k ^ OTHER_KEY], OTHER_THREAD) : keys[k ^ OTHER_KEY];
  }
  UNROLL for (u32 k = 0; k < KEYS; k++) {
    const bool is_upper = Top < KEYS ? k & Top : member() & Top / KEYS;
    keys[k] = is_upper ? max(keys[k], others[k]) : min(keys[k], others[k]);
  }
}

template <u32 Distance> DEVICE void order_halves(u32 (&keys)[KEYS], u32* spare) {
  if constexpr (Distance > 0) {
    order_pairs<Distance, Distance>(keys, spare);
    order_halves<Distance / 2>(keys, spare);
  }
}

// Merges sorted runs of this length, and then longer ones, until one run holds the first `count` keys.
template <u32 Run> DEVICE void merge_runs(u32 (&keys)[KEYS], u32 count, u32* spare) {
  if constexpr (Run < ENTRIES) {
    if (Run >= count) return;
    order_pairs<2 * Run - 1, Run>(keys, spare);
    order_halves<Run / 2>(keys, spare);
    merge_runs<2 * Run>(keys, count, spare);
  }
}

// Sorts the first `count` of ENTRIES keys in shared memory.
DEVICE void sort(Vector<u32, KEYS> (&shared)[TEAM], u32 count) {
  Vector<u32, KEYS> mine = shared[member()];
  UNROLL for (u32 k = 0; k < KEYS; k++) if (member() * KEYS + k >= count) mine[k] = NONE;
  sync_team();
  merge_runs<1>(mine.at, count, reinterpret_cast<u32*>(shared));
  shared[member()] = mine;
  sync_team();
}
