struct Shared { ReduceStorage storage; BinCounters lists; u32 tile; };

// Returns the entries in all earlier tiles. Tiles are few, so a block adds them all. Blocks take tiles in the order in
// which they start, so the blocks that it waits for are running.
DEVICE u64 entries_before(const Params& p, u32 tile, ReduceStorage& storage) {
  u64 entries = 0;
  for (u32 other = threadIdx.x; other < tile; other += TEAM) {
    u64 published = 0;
    for (u32 polls = 0; !published; count_poll(polls)) published = static_cast<volatile u64*>(p.tiles)[other];
    entries += published - 1;
  }
  return reduce_team(entries, sum_op, storage);
}

extern "C" __global__ void __launch_bounds__(TEAM) entry(const Params p) {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& s = *reinterpret_cast<Shared*>(shared_memory());
  if (threadIdx.x == 0) s.tile = atom_inc_relaxed(&p.tally->started_blocks, gridDim.x);
  sync_threads();
  const u64 begin = u64(s.tile) * p.size, end = min(begin + p.size, u64(p.a.rows));

  u64 entries = 0;
  for (u64 base = begin; base < end; base += TEAM) {
    const u32 row = base + threadIdx.x;
    u32 bin = NO_BIN;
    if (row < end) {
      const Row info = p.rows[row];
      const u32 ways = index_at(p.a.offsets + 1, row) - index_at(p.a.offsets, row);
      entries += info.entries;
      if (info.entries) bin = bin_of(p, info, ways);
    }
    append_to_bin(p, row, bin, p.tally->filling, s.lists);
  }
  entries = reduce_team(entries, sum_op, s.storage);
  if (threadIdx.x == 0 && begin < end) {
    static_cast<volatile u64*>(p.tiles)[s.tile] = entries + 1;
    atomicAdd(&p.tally->entries, entries);
  }
  publish_tally(p, true);

  // The rest runs while the host allocates C.
  if (s.tile == 0 && threadIdx.x == 0) p.c_offsets[0] = 0;
  if (begin >= end) return;
  u64 offset = entries_before(p, s.tile, s.storage);
  for (u64 base = begin; base < end; base += TEAM) {
    const u64 row = base + threadIdx.x, mine = row < end ? p.rows[row].entries : 0;
    const Scan<u64> scan = scan_team(mine, s.storage);
    if (row < end) p.c_offsets[row + 1] = offset + scan.before + mine;
    offset += scan.total;
  }
}
