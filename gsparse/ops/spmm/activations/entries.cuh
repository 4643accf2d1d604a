{% include "not_finite.cuh" %}

// One thread multiplies a row of A by the entries of a column of B that pass the threshold. This is slow, and rare.
DEVICE float recompute_element(const Params& p, u32 row, u32 column) {
  float sum = 0;
  NO_UNROLL for (u32 k = 0; k < p.depth && sum == sum; k++) {  // NaN is final
    const Element* const b = p.call.b + k * p.b_row_stride + column * p.b_column_stride;
    if (pass_mask(ldcg(&b->bits), p.limit)) add_entry(sum, reinterpret_cast<const u16*>(p.a)[u64(k) * p.pitch + row], b);
  }
  return sum;
}
