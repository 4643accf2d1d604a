extern "C" __global__ void __launch_bounds__(TEAM) entry(const Params p) {
  static_assert(sizeof(Partials) <= SHARED_BYTES);
  Partials& partials = *reinterpret_cast<Partials*>(shared_memory());
  const u64 begin = blockIdx.x * p.size, end = min(begin + p.size, u64(p.a.rows));

  // Tiles are few, so each block adds up those before its own, and waits for no other.
  u64 offset = 0;
  for (u32 tile = threadIdx.x; tile < blockIdx.x; tile += TEAM) offset += p.tiles[tile];
  offset = reduce_team(offset, sum_of, partials);

  if (blockIdx.x == 0 && threadIdx.x == 0) p.c_offsets[0] = 0;
  for (u64 base = begin; base < end; base += TEAM) {
    const u64 row = base + threadIdx.x, entries = row < end ? p.rows[row].entries : 0;
    const Scan<u64> scan = scan_team(entries, partials);
    if (row < end) p.c_offsets[row + 1] = offset + scan.before + entries;
    offset += scan.total;
  }
}
