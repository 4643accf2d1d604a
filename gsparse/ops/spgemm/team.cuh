// A team is a warp or a whole block. All its threads call these together.
constexpr u32 WARPS = TEAM / 32;

DEVICE u32 lane() { return threadIdx.x % 32; }
// The shuffle tells the compiler that a warp's lanes agree, which spares it the code for their parting.
DEVICE u32 warp() { return shfl(threadIdx.x / 32, 0); }
DEVICE u32 lanes_below() { return ~(~0u << lane()); }
DEVICE u32 member() { return threadIdx.x % TEAM; }
DEVICE void sync_team() {
  if constexpr (TEAM == 32) __syncwarp();
  else __syncthreads();
}

DEVICE bool any_in_team(bool vote) {
  if constexpr (TEAM > 32) return __syncthreads_or(vote);
  __syncwarp();
  return ballot(vote);
}

struct Partials { u64 of_warp[WARPS]; };

[[maybe_unused]] constexpr struct { template <class T> DEVICE T operator()(T x, T y) const { return x + y; } } sum_of;
[[maybe_unused]] constexpr struct { DEVICE u32 operator()(u32 x, u32 y) const { return min(x, y); } } least_of;
[[maybe_unused]] constexpr struct { DEVICE u32 operator()(u32 x, u32 y) const { return max(x, y); } } greatest_of;

// Over each group of so many neighbouring lanes.
template <class T, class Join> DEVICE T reduce_lanes(T x, Join join, u32 lanes = 32) {
  for (u32 distance = 1; distance < lanes; distance *= 2) x = join(x, shfl_xor(x, distance));
  return x;
}

template <class T, class Join> DEVICE T reduce_team(T x, Join join, Partials& partials) {
  x = reduce_lanes(x, join);
  if constexpr (WARPS > 1) {
    if (lane() == 0) partials.of_warp[member() / 32] = x;
    __syncthreads();
    x = reduce_lanes(T(partials.of_warp[lane() % WARPS]), join, WARPS);
    __syncthreads();
  }
  return x;
}

template <class T> DEVICE T sum_up_to_lane(T x, u32 lanes) {
  UNROLL for (u32 distance = 1; distance < lanes; distance *= 2) {
    if constexpr (sizeof(T) == 4) x = shfl_up_add(x, distance);
    else if (const T below = shfl_up(x, distance); lane() >= distance) x += below;
  }
  return x;
}

template <class T> struct Scan { T before, total; };

// Over the warps of a block, each of whose last lane gives its x.
template <class T> DEVICE Scan<T> scan_warps(T x, Partials& partials) {
  if (lane() == 31) partials.of_warp[member() / 32] = x;
  __syncthreads();
  const T of_warp = T(partials.of_warp[lane() % WARPS]), up_to_warp = sum_up_to_lane(of_warp, WARPS);
  __syncthreads();
  return {shfl(up_to_warp - of_warp, member() / 32), shfl(up_to_warp, WARPS - 1)};
}

template <class T> DEVICE Scan<T> scan_team(T x, Partials& partials) {
  const T in_warp = sum_up_to_lane(x, 32);
  if constexpr (WARPS == 1) {
    return {in_warp - x, shfl(in_warp, 31)};
  } else {
    const Scan<T> warps = scan_warps(in_warp, partials);
    return {warps.before + in_warp - x, warps.total};
  }
}

// The first position from `low` to `high` at which `reached` holds, given that it then holds at all later ones.
template <class Test> DEVICE u32 first_where(u32 low, u32 high, Test reached) {
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (reached(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}
