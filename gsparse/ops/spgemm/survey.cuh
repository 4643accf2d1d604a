// Nothing has checked the operands yet, so every index is clamped before it is followed.

constexpr u32 AT_ONCE = 4;  // the entries whose loads a thread has in flight

struct Shared { ReduceStorage storage; BinCounters lists; };

// Returns a number that sums to zero over the grid only for sorted CSR without duplicates. Columns may fail to rise
// only where a row begins, so it counts all such places and subtracts those at rows' beginnings. The work is even,
// however long the rows are.
DEVICE u64 count_format_errors(const Operand& m, u64 width, u32 thread, u32 threads) {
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
  return falls + (u64(broken) << 32);  // 2^32 is more than all rows could subtract.
}

// The total length, the greatest length and the range of columns of the rows of B that some entries of A select.
struct RowBounds {
  u32 products = 0, longest = 0, first = NONE, last = 0;

  template <class Reduce> DEVICE RowBounds reduced(Reduce reduce) const {
    return {reduce(products, sum_op), reduce(longest, max_op), reduce(first, min_op), reduce(last, max_op)};
  }
};

DEVICE RowBounds bounds_of_entries(const Params& p, u32 begin, u32 end, u32 step) {
  RowBounds bounds;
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
      bounds = {bounds.products + length, max(bounds.longest, length), min(bounds.first, first), max(bounds.last, last)};
    }
  }
  return bounds;
}

// Returns a row's bounds in the first of the `lanes` threads that share it. Longer rows get a warp, or the whole block.
DEVICE RowBounds bounds_of_row(const Params& p, u32 begin, u32 end, u32 lanes, ReduceStorage& storage) {
  const bool leads = threadIdx.x % lanes == 0, for_block = end - begin > 1024, for_lanes = end - begin <= 16 * lanes;
  RowBounds bounds = bounds_of_entries(p, begin + threadIdx.x % lanes, for_lanes ? end : 0, lanes)
                    .reduced([&](u32 x, auto op) { return reduce_lanes(x, op, lanes); });

  for (u32 waiting = ballot(leads && !for_lanes && !for_block); waiting; waiting &= waiting - 1) {
    const u32 leader = popc(~waiting & (waiting - 1)), from = shfl(begin, leader), to = shfl(end, leader);
    const RowBounds whole = bounds_of_entries(p, from + lane(), to, 32).reduced([](u32 x, auto op) { return reduce_lanes(x, op); });
    if (lane() == leader) bounds = whole;
  }

  const auto across_block = [&](u32 x, auto op) { return reduce_team(x, op, storage); };
  for (bool waits = leads && for_block; sync_threads_or(waits);) {
    const bool chosen = across_block(waits ? threadIdx.x : NONE, min_op) == threadIdx.x;
    const u32 from = across_block(chosen ? begin : 0, sum_op), to = across_block(chosen ? end : 0, sum_op);
    const RowBounds whole = bounds_of_entries(p, from + threadIdx.x, to, TEAM).reduced(across_block);
    if (chosen) bounds = whole, waits = false;
  }
  return bounds;
}

// Bins the rows for counting. Returns this thread's share of a lower bound on C's entries.
DEVICE u64 survey_rows(const Params& p, Shared& s) {
  const u32 lanes = p.size, rows_at_once = TEAM / lanes;
  u64 fewest_entries = 0;
  for (u32 base = blockIdx.x * rows_at_once; base < p.a.rows; base += p.row_blocks * rows_at_once) {
    const u32 row = base + threadIdx.x / lanes;
    const bool exists = row < p.a.rows, has_rows_of_b = exists && p.b.rows > 0;
    const u32 end = has_rows_of_b ? min(index_at(p.a.offsets + 1, row), p.a.entries) : 0;
    const u32 begin = has_rows_of_b ? min(index_at(p.a.offsets, row), end) : 0;
    const RowBounds bounds = bounds_of_row(p, begin, end, lanes, s.storage);

    u32 bin = NO_BIN;
    if (exists && threadIdx.x % lanes == 0) {
      const u32 span = bounds.products ? bounds.last - bounds.first + 1 : 0;
      const Row info{bounds.products, bounds.first, span, min(bounds.products, span)};
      p.rows[row] = info;
      fewest_entries += bounds.longest;
      // Otherwise the two bounds agree, and give the count.
      if (info.entries > bounds.longest) bin = bin_of(p, info, end - begin);
    }
    append_to_bin(p, row, bin, p.tally->counting, s.lists);
  }
  return fewest_entries;
}

// Puts all rows into the first bin without looking at them, for the panel accumulator.
DEVICE void skip_rows(const Params& p, u32 thread, u32 threads) {
  for (u32 row = thread; row < p.a.rows; row += threads) p.rows[row] = {0, 0, u32(p.width), 0};
  if (thread == 0) p.tally->counting[0] = p.a.rows;
}

extern "C" __global__ void __launch_bounds__(TEAM, 4) entry(const Params p) {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& s = *reinterpret_cast<Shared*>(shared_memory());
  const auto report = [&](u64* total, u64 x) {
    x = reduce_team(x, sum_op, s.storage);
    if (threadIdx.x == 0 && x) atomicAdd(total, x);
  };
  if (blockIdx.x < p.row_blocks) {
    report(&p.tally->fewest_entries, survey_rows(p, s));
  } else {
    const u32 thread = (blockIdx.x - p.row_blocks) * TEAM + threadIdx.x, threads = (gridDim.x - p.row_blocks) * TEAM;
    for (u32 tile = thread; tile < MAX_TILES; tile += threads) p.tiles[tile] = 0;
    if (p.row_blocks == 0) skip_rows(p, thread, threads);
    const bool same_pattern = p.a.offsets == p.b.offsets && p.a.columns == p.b.columns && p.a.entries == p.b.entries &&
                         p.a.rows == p.b.rows && p.b.rows == p.width;
    const u64 flaws = count_format_errors(p.a, p.b.rows, thread, threads);
    report(&p.tally->flaws, same_pattern ? flaws : flaws + count_format_errors(p.b, p.width, thread, threads));
  }
  if (p.tells_host) publish_tally(p, false);
}
