// ---- Joining the boxes of a warp or block: BITMAP above TOTAL, SEGMENT above BITMAP

// A segmented scan. `tail` is what a box leaves open, and a box that `closes` a sum starts a new segment.
// Returns what the boxes before this one left open.
template <Level JOIN> DEVICE Sums carried_in(Sums tail, bool closes) {
  Sums carry = {};
  if constexpr (JOIN == Level::thread) return carry;
  const int lane = threadIdx.x % 32, thread = lane / LANES, warp = threadIdx.x / 32;
  const u32 closers = ballot(closes), earlier = closers & ((1u << thread * LANES) - 1);
  const int segment = closes ? thread : earlier ? (31 - clz(earlier)) / LANES : 0;
  auto from_before = [](Sums sums, int threads) {
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = shfl_up(sums[i], threads * LANES);
    return sums;
  };
  UNROLL for (int distance = 1; distance < WARP_THREADS; distance *= 2) {
    const Sums before = from_before(tail, distance);
    if (thread - distance >= segment) tail += before;
  }
  if constexpr (WARP_THREADS > 1) {
    const Sums before = from_before(tail, 1);
    if (thread > 0) carry = before;
  }
  if constexpr (JOIN == Level::block) {
    Sums* warp_tails = reinterpret_cast<Sums*>(shared_memory());
    u32* warp_closes = reinterpret_cast<u32*>(warp_tails + blockDim.x / 32 * LANES);
    if (NESTED) __syncthreads();  // an earlier pass may still read them
    if (thread == WARP_THREADS - 1) warp_tails[warp * LANES + lane % LANES] = tail;
    if (lane == 0) warp_closes[warp] = closers;
    __syncthreads();
    for (int w = warp - 1; closes && !earlier && w >= 0; w--) {
      carry += warp_tails[w * LANES + lane % LANES];
      if (warp_closes[w]) break;
    }
  }
  return carry;
}
