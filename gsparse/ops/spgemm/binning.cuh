constexpr u32 NO_BIN = MAX_BINS;

// Returns the first bin whose limits admit the row.
DEVICE u32 bin_of(const Params& p, const Row& row, u32 ways) {
  UNROLL for (u32 bin = 0; bin < MAX_BINS - 1; bin++) {
    const Limits limit = p.limits[bin];
    if (ways <= limit.ways && row.products <= limit.products && row.entries <= limit.entries && row.span <= limit.span &&
        row.span <= u64(limit.spread) * row.entries)
      return bin;
  }
  return MAX_BINS - 1;
}

struct BinCounters { u32 arrivals[MAX_BINS], starts[MAX_BINS]; };

// Appends each thread's row to its bin's list. A block's rows stay together, and cost one global atomic a bin.
DEVICE void append_to_bin(const Params& p, u32 row, u32 bin, u64* counts, BinCounters& s) {
  if (threadIdx.x < MAX_BINS) s.arrivals[threadIdx.x] = 0;
  sync_threads();
  const u32 place = bin == NO_BIN ? 0 : atomicAdd(s.arrivals + bin, 1u);
  sync_threads();
  if (threadIdx.x < MAX_BINS && s.arrivals[threadIdx.x])
    s.starts[threadIdx.x] = atomicAdd(counts + threadIdx.x, u64(s.arrivals[threadIdx.x]));
  sync_threads();
  if (bin != NO_BIN) p.lists[u64(bin) * p.a.rows + s.starts[bin] + place] = row;
}

// The last block to finish copies the tally to pinned host memory, which the host is polling. With `clears`, each word
// of the tally is zero again before the host sees its copy.
DEVICE void publish_tally(const Params& p, bool clears) {
  constexpr u32 WORDS = sizeof(Tally) / sizeof(u64) - 1;
  static_assert(WORDS <= 32);
  sync_threads();
  if (threadIdx.x >= 32) return;
  const bool is_last = ballot(threadIdx.x == 0 && arrive_last(&p.tally->finished_blocks, gridDim.x));
  sync_warp();
  if (!is_last || threadIdx.x >= WORDS) return;
  u64* const word = reinterpret_cast<u64*>(p.tally) + threadIdx.x;
  const u64 value = ldcg(word);
  static_cast<volatile u64*>(p.mailbox)[threadIdx.x] = clears ? atomicAdd(word, -value) : value;
}
