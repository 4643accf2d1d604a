constexpr u32 NO_BIN = MOST_BINS;

struct Lists { u32 arrivals[MOST_BINS], starts[MOST_BINS]; };

// Appends each thread's row to its bin's list. A block's rows stay together, and cost one global atomic a bin.
DEVICE void enlist(const Params& p, u32 row, u32 bin, u64* counts, Lists& s) {
  if (threadIdx.x < MOST_BINS) s.arrivals[threadIdx.x] = 0;
  sync_block();
  const u32 place = bin == NO_BIN ? 0 : fetch_and_add(s.arrivals + bin, 1u);
  sync_block();
  if (threadIdx.x < MOST_BINS && s.arrivals[threadIdx.x])
    s.starts[threadIdx.x] = fetch_and_add(counts + threadIdx.x, u64(s.arrivals[threadIdx.x]));
  sync_block();
  if (bin != NO_BIN) p.list[u64(bin) * p.a.rows + s.starts[bin] + place] = row;
}
