// A bitonic sort in registers. Each thread holds Keys neighbouring keys, so most steps need no shuffle.

// Orders each key i with key i ^ Mask, where Top is the mask's highest bit.
template <u32 Mask, u32 Top, u32 Keys> DEVICE void compare_exchange(u32 (&keys)[Keys], u32* exchange) {
  constexpr u32 OTHER_THREAD = Mask / Keys, OTHER_KEY = Mask % Keys;
  u32 others[Keys];
  if constexpr (OTHER_THREAD >= 32) {
    UNROLL for (u32 k = 0; k < Keys; k++) exchange[k * TEAM + team_rank()] = keys[k];
    sync_threads();
    UNROLL for (u32 k = 0; k < Keys; k++) others[k] = exchange[(k ^ OTHER_KEY) * TEAM + (team_rank() ^ OTHER_THREAD)];
    sync_threads();
  } else {
    UNROLL for (u32 k = 0; k < Keys; k++) others[k] = OTHER_THREAD ? shfl_xor(keys[k ^ OTHER_KEY], OTHER_THREAD) : keys[k ^ OTHER_KEY];
  }
  UNROLL for (u32 k = 0; k < Keys; k++) {
    const bool is_upper = Top < Keys ? k & Top : team_rank() & Top / Keys;
    keys[k] = is_upper ? max(keys[k], others[k]) : min(keys[k], others[k]);
  }
}

template <u32 Distance, u32 Keys> DEVICE void bitonic_merge(u32 (&keys)[Keys], u32* exchange) {
  if constexpr (Distance > 0) {
    compare_exchange<Distance, Distance>(keys, exchange);
    bitonic_merge<Distance / 2>(keys, exchange);
  }
}

// Merges sorted runs of this length, and then longer ones, until one run holds the first `count` keys.
template <u32 Run, u32 Keys> DEVICE void merge_runs(u32 (&keys)[Keys], u32 count, u32* exchange) {
  if constexpr (Run < Keys * TEAM) {
    if (Run >= count) return;
    compare_exchange<2 * Run - 1, Run>(keys, exchange);
    bitonic_merge<Run / 2>(keys, exchange);
    merge_runs<2 * Run>(keys, count, exchange);
  }
}

// Sorts `count` keys in shared memory, which has room for Keys * TEAM. Fewer keys get a smaller network.
template <u32 Keys> DEVICE void sort(u32* keys, u32 count) {
  if constexpr (Keys > (WARPS == 1 ? 1 : 2)) {
    if (count <= Keys / 2 * TEAM) return sort<Keys / 2>(keys, count);
  }
  Vector<u32, Keys>& own_keys = reinterpret_cast<Vector<u32, Keys>*>(keys)[team_rank()];
  Vector<u32, Keys> mine = own_keys;
  UNROLL for (u32 k = 0; k < Keys; k++) if (team_rank() * Keys + k >= count) mine[k] = NONE;
  sync_team();
  merge_runs<1>(mine.at, count, keys);
  own_keys = mine;
  sync_team();
}
