{% include "not_finite.cuh" %}

// An Inf or NaN in B shows in every row of its column, so the first rows tell. A product tests two sums at once, and
// if it overflows, only time is lost.
DEVICE bool any_not_finite(const Tile& sums) {
  float total = 0;
  UNROLL for (int n = 0; n < CHUNKS; n++) total = fmaf(sums.at[0][n][0], sums.at[0][n][1], total);
  return __builtin_expect(ballot(is_not_finite(total)), false);
}

// One thread multiplies a row of a strip by a column of B. This is slow, and rare.
DEVICE float sum_of_entries(const Params& p, u32 strip, u32 row, u32 column) {
  float sum = 0;
  NO_UNROLL for (u64 i = strip ? u64(p.ends[strip - 1]) * 16 : 0; i < u64(p.ends[strip]) * 16 && sum == sum; i++) {  // NaN is final
    const u32 k = i % 16, lane = row % 8 * 4 + k % 8 / 2;
    const u64 slot = (i / 16 * (HEIGHT / 16) + row / 16) * 256 + lane * 8 + k / 8 * 4 + row / 8 % 2 * 2 + k % 2;
    if (!(p.present[slot / 8] << slot % 8 & 0x80)) continue;
    const u8* const b = reinterpret_cast<const u8*>(p.call.b + column * p.b_column_stride) + u64(reinterpret_cast<const u32*>(p.columns)[i]) * p.b_pitch;
    sum = fmaf(widen(reinterpret_cast<const Element*>(p.values)[slot]), widen(*reinterpret_cast<const Element*>(b)), sum);
  }
  return sum;
}
