// Nothing has checked the operands yet, so every index is clamped before it is followed.

constexpr u32 AT_ONCE = 4;  // the entries whose loads a thread has in flight

struct Shared { Partials partials; Lists lists; };

// Sums to zero over the grid only for sorted CSR without duplicates. Columns may fail to rise only where a row begins,
// so it counts all such places and takes off those at rows' beginnings: even work, however long the rows are.
DEVICE u64 flaws_of(const Operand& m, u64 width, u32 thread, u32 threads) {
  const auto falls_at = [&](u32 i) { return (i > 0) & (ldg(m.columns + i) <= ldg(m.columns + i - (i > 0))); };
  bool broken = false;
  u64 falls = 0;
  for (u32 first = thread; first < m.entries; first += AT_ONCE * threads) {
    UNROLL for (u32 d = 0; d < AT_ONCE; d++) {
      const u32 i = min(first + d * threads, m.entries - 1);
      broken |= u64(ldg(m.columns + i)) >= width;
      falls += falls_at(i) & (i == first + d * threads);
    }
  }
  for (u32 row = thread; row < m.rows; row += threads) {
    const u64 begin = ldg(m.offsets + row), end = ldg(m.offsets + row + 1);
    if (begin > end || end > m.entries) broken = true;
    else if (begin < end) falls -= falls_at(begin);
  }
  if (thread == 0) broken |= m.offsets[0] != 0 || u64(m.offsets[m.rows]) != m.entries;
  return falls + (u64(broken) << 32);  // more than all rows could take off
}

// The rows of B that some entries of A select.
struct Reach {
  u32 products = 0, longest = 0, first = NONE, last = 0;

  template <class Reduce> DEVICE Reach joined(Reduce reduce) const {
    return {reduce(products, sum_of), reduce(longest, greatest_of), reduce(first, least_of), reduce(last, greatest_of)};
  }
};

DEVICE Reach reach_of(const Params& p, u32 begin, u32 end, u32 step) {
  Reach reach;
  for (u32 i = begin; i < end; i += AT_ONCE * step) {
    u32 from[AT_ONCE], to[AT_ONCE];
    UNROLL for (u32 d = 0; d < AT_ONCE; d++) {
      const u32 k = min(index_at(p.a.columns, min(i + d * step, end - 1)), p.b.rows - 1);
      from[d] = index_at(p.b.offsets, k);
      to[d] = min(index_at(p.b.offsets + 1, k), p.b.entries);
    }
    UNROLL for (u32 d = 0; d < AT_ONCE; d++) {
      const bool counts = i + d * step < end && from[d] < to[d];
      const u32 first = counts ? index_at(p.b.columns, from[d]) : NONE, last = counts ? index_at(p.b.columns, to[d] - 1) : 0;
      const u32 length = counts ? to[d] - from[d] : 0;
      reach = {reach.products + length, max(reach.longest, length), min(reach.first, first), max(reach.last, last)};
    }
  }
  return reach;
}

// For the first of the `lanes` threads that were given this row of A. Longer rows get a warp, or the whole block.
DEVICE Reach reach_of_row(const Params& p, u32 begin, u32 end, u32 lanes, Partials& partials) {
  const bool leads = threadIdx.x % lanes == 0, for_block = end - begin > 1024, for_lanes = end - begin <= 16 * lanes;
  Reach reach = reach_of(p, begin + threadIdx.x % lanes, for_lanes ? end : 0, lanes)
                    .joined([&](u32 x, auto join) { return reduce_lanes(x, join, lanes); });

  for (u32 waiting = ballot(leads && !for_lanes && !for_block); waiting; waiting &= waiting - 1) {
    const u32 leader = popc(~waiting & (waiting - 1)), from = shfl(begin, leader), to = shfl(end, leader);
    const Reach whole = reach_of(p, from + lane(), to, 32).joined([](u32 x, auto join) { return reduce_lanes(x, join); });
    if (lane() == leader) reach = whole;
  }

  const auto across_block = [&](u32 x, auto join) { return reduce_team(x, join, partials); };
  for (bool waits = leads && for_block; __syncthreads_or(waits);) {
    const bool chosen = across_block(waits ? threadIdx.x : NONE, least_of) == threadIdx.x;
    const u32 from = across_block(chosen ? begin : 0, sum_of), to = across_block(chosen ? end : 0, sum_of);
    const Reach whole = reach_of(p, from + threadIdx.x, to, TEAM).joined(across_block);
    if (chosen) reach = whole, waits = false;
  }
  return reach;
}

// Bins the rows for counting. Returns this thread's share of the entries that C has at least.
DEVICE u64 survey_rows(const Params& p, Shared& s) {
  const u32 lanes = p.size, rows_at_once = TEAM / lanes;
  u64 fewest_entries = 0;
  for (u32 base = blockIdx.x * rows_at_once; base < p.a.rows; base += p.row_blocks * rows_at_once) {
    const u32 row = base + threadIdx.x / lanes;
    const bool exists = row < p.a.rows, can_reach = exists && p.b.rows > 0;
    const u32 end = can_reach ? min(index_at(p.a.offsets + 1, row), p.a.entries) : 0;
    const u32 begin = can_reach ? min(index_at(p.a.offsets, row), end) : 0;
    const Reach reach = reach_of_row(p, begin, end, lanes, s.partials);

    u32 bin = NO_BIN;
    if (exists && threadIdx.x % lanes == 0) {
      const u32 span = reach.products ? reach.last - reach.first + 1 : 0;
      const Row known{reach.products, reach.first, span, min(reach.products, span)};
      p.rows[row] = known;
      fewest_entries += reach.longest;
      if (known.entries > reach.longest) bin = bin_of(p, known, end - begin);  // else both bounds are the count
    }
    enlist(p, row, bin, p.tally->counting, s.lists);
  }
  return fewest_entries;
}

// A panel takes all rows, whatever they are like.
DEVICE void skip_rows(const Params& p, u32 thread, u32 threads) {
  for (u32 row = thread; row < p.a.rows; row += threads) p.rows[row] = {0, 0, u32(p.width), 0};
  if (thread == 0) p.tally->counting[0] = p.a.rows;
}

extern "C" __global__ void __launch_bounds__(TEAM, 4) entry(const Params p) {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& s = *reinterpret_cast<Shared*>(shared_memory());
  const auto report = [&](u64* total, u64 x) {
    x = reduce_team(x, sum_of, s.partials);
    if (threadIdx.x == 0 && x) atomicAdd(total, x);
  };
  if (blockIdx.x < p.row_blocks) {
    report(&p.tally->fewest_entries, survey_rows(p, s));
  } else {
    const u32 thread = (blockIdx.x - p.row_blocks) * TEAM + threadIdx.x, threads = (gridDim.x - p.row_blocks) * TEAM;
    for (u32 tile = thread; tile < MOST_TILES; tile += threads) p.tiles[tile] = 0;
    if (p.row_blocks == 0) skip_rows(p, thread, threads);
    const bool squares = p.a.offsets == p.b.offsets && p.a.columns == p.b.columns && p.a.entries == p.b.entries &&
                         p.a.rows == p.b.rows && p.b.rows == p.width;
    const u64 flaws = flaws_of(p.a, p.b.rows, thread, threads);
    report(&p.tally->flaws, squares ? flaws : flaws + flaws_of(p.b, p.width, thread, threads));
  }
  if (p.tells_host) tell_host(p, false);
}
