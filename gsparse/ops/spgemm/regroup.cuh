struct Shared { Partials partials; Lists lists; u32 tile; };

// Tiles are few, so a block adds up all those before its own. It takes its tile as it starts, so their blocks are running.
DEVICE u64 entries_before(const Params& p, u32 tile, Partials& partials) {
  u64 entries = 0;
  for (u32 other = threadIdx.x; other < tile; other += TEAM) {
    u64 published = 0;
    for (u32 polls = 0; !published; count_poll(polls)) published = static_cast<volatile u64*>(p.tiles)[other];
    entries += published - 1;
  }
  return reduce_team(entries, sum_of, partials);
}

extern "C" __global__ void __launch_bounds__(TEAM) entry(const Params p) {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& s = *reinterpret_cast<Shared*>(shared_memory());
  if (threadIdx.x == 0) s.tile = atom_inc_relaxed(&p.tally->started_blocks, gridDim.x);
  __syncthreads();
  const u64 begin = u64(s.tile) * p.size, end = min(begin + p.size, u64(p.a.rows));

  u64 entries = 0;
  for (u64 base = begin; base < end; base += TEAM) {
    const u32 row = base + threadIdx.x;
    u32 bin = NO_BIN;
    if (row < end) {
      const Row known = p.rows[row];
      const u32 ways = index_at(p.a.offsets + 1, row) - index_at(p.a.offsets, row);
      entries += known.entries;
      if (known.entries) bin = bin_of(p, known, ways);
    }
    enlist(p, row, bin, p.tally->filling, s.lists);
  }
  entries = reduce_team(entries, sum_of, s.partials);
  if (threadIdx.x == 0 && begin < end) {
    static_cast<volatile u64*>(p.tiles)[s.tile] = entries + 1;
    atomicAdd(&p.tally->entries, entries);
  }
  tell_host(p, true);

  // The rest runs while the host allocates C.
  if (s.tile == 0 && threadIdx.x == 0) p.c_offsets[0] = 0;
  if (begin >= end) return;
  u64 offset = entries_before(p, s.tile, s.partials);
  for (u64 base = begin; base < end; base += TEAM) {
    const u64 row = base + threadIdx.x, mine = row < end ? p.rows[row].entries : 0;
    const Scan<u64> scan = scan_team(mine, s.partials);
    if (row < end) p.c_offsets[row + 1] = offset + scan.before + mine;
    offset += scan.total;
  }
}
