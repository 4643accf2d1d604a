// Compares C with what it should be, in one pass. Each warp reports its largest error, as a share of the bound.
#include "device.cuh"

enum class Format : u32 { fp16, bf16, fp32, fp64 };

// All arrays are contiguous, and in the same order. The reference may hold only C's first columns, which then repeat.
struct Params {
  const void* c;
  const void* expected;  // doubles if there is a bound, else floats
  const double* bound;   // null if C must be exact
  double* shares;        // one for each warp
  u64 rows, columns, period;
  Format format;
  u32 by_column;
};

DEVICE double element(const Params& p, u64 i) {
  switch (p.format) {
    case Format::fp16: return widen(static_cast<const f16*>(p.c)[i]);
    case Format::bf16: return widen(static_cast<const bf16*>(p.c)[i]);
    case Format::fp32: return static_cast<const float*>(p.c)[i];
    default: return static_cast<const double*>(p.c)[i];
  }
}

DEVICE u64 place_in_reference(const Params& p, u64 i) {
  if (p.period == p.columns) return i;
  return p.by_column ? i % (p.rows * p.period) : i / p.columns * p.period + i % p.columns % p.period;
}

DEVICE double share_of_bound(const Params& p, u64 i) {
  constexpr double WRONG = __builtin_huge_val();
  const u64 k = place_in_reference(p, i);
  if (!p.bound) return element(p, i) == static_cast<const float*>(p.expected)[k] ? 0 : WRONG;
  const double share = (element(p, i) - static_cast<const double*>(p.expected)[k]) / p.bound[k];
  return share >= 0 ? share : share < 0 ? -share : WRONG;  // NaN is neither
}

DEVICE double larger(double a, double b) { return a > b ? a : b; }

extern "C" __global__ void __launch_bounds__(256) entry(const __grid_constant__ Params p) {
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  double worst = 0;
  const u64 count = p.rows * p.columns;
  for (u64 i = thread; i < count; i += gridDim.x * blockDim.x) worst = larger(worst, share_of_bound(p, i));
  UNROLL for (int distance = 1; distance < 32; distance *= 2) worst = larger(worst, shfl_xor(worst, distance));
  if (thread % 32 == 0) p.shares[thread / 32] = worst;
}
