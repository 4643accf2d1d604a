// Collectives of a team, which is a warp or a whole block. All its threads call these together.
constexpr u32 WARPS = TEAM / 32;

DEVICE u32 lane() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the result is warp-uniform, so it emits no code for divergence.
DEVICE u32 warp() { return shfl(threadIdx.x / 32, 0); }
DEVICE u32 lanes_below() { return ~(~0u << lane()); }
DEVICE u32 team_rank() { return threadIdx.x % TEAM; }
DEVICE void sync_team() {
  if constexpr (TEAM == 32) sync_warp();
  else sync_threads();
}

DEVICE bool any_in_team(bool vote) {
  if constexpr (TEAM > 32) return sync_threads_or(vote);
  sync_warp();
  return ballot(vote);
}

struct ReduceStorage { u64 of_warp[WARPS]; };

[[maybe_unused]] constexpr struct { template <class T> DEVICE T operator()(T x, T y) const { return x + y; } } sum_op;
[[maybe_unused]] constexpr struct { DEVICE u32 operator()(u32 x, u32 y) const { return min(x, y); } } min_op;
[[maybe_unused]] constexpr struct { DEVICE u32 operator()(u32 x, u32 y) const { return max(x, y); } } max_op;

// Reduces within each group of `lanes` neighbouring lanes.
template <class T, class Op> DEVICE T reduce_lanes(T x, Op op, u32 lanes = 32) {
  for (u32 distance = 1; distance < lanes; distance *= 2) x = op(x, shfl_xor(x, distance));
  return x;
}

template <class T, class Op> DEVICE T reduce_team(T x, Op op, ReduceStorage& storage) {
  x = reduce_lanes(x, op);
  if constexpr (WARPS > 1) {
    if (lane() == 0) storage.of_warp[team_rank() / 32] = x;
    sync_threads();
    x = reduce_lanes(T(storage.of_warp[lane() % WARPS]), op, WARPS);
    sync_threads();
  }
  return x;
}

template <class T> DEVICE T warp_inclusive_sum(T x, u32 lanes) {
  UNROLL for (u32 distance = 1; distance < lanes; distance *= 2) {
    if constexpr (sizeof(T) == 4) x = shfl_up_add(x, distance);
    else if (const T below = shfl_up(x, distance); lane() >= distance) x += below;
  }
  return x;
}

template <class T> struct Scan { T before, total; };

// Scans over the warps of a block. The last lane of each warp supplies its x.
template <class T> DEVICE Scan<T> scan_warps(T x, ReduceStorage& storage) {
  if (lane() == 31) storage.of_warp[team_rank() / 32] = x;
  sync_threads();
  const T of_warp = T(storage.of_warp[lane() % WARPS]), up_to_warp = warp_inclusive_sum(of_warp, WARPS);
  sync_threads();
  return {shfl(up_to_warp - of_warp, team_rank() / 32), shfl(up_to_warp, WARPS - 1)};
}

template <class T> DEVICE Scan<T> scan_team(T x, ReduceStorage& storage) {
  const T in_warp = warp_inclusive_sum(x, 32);
  if constexpr (WARPS == 1) {
    return {in_warp - x, shfl(in_warp, 31)};
  } else {
    const Scan<T> warps = scan_warps(in_warp, storage);
    return {warps.before + in_warp - x, warps.total};
  }
}

// Finds by binary search the first position from `low` to `high` at which `reached` holds.
template <class Test> DEVICE u32 partition_point(u32 low, u32 high, Test reached) {
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (reached(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}
