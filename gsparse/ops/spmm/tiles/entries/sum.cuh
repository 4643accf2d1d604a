{% include "not_finite.cuh" %}

{% if quantised %}
{% include "tiles/entries/quantised.cuh" %}

{% endif %}
{% include "tiles/entries/" ~ (quantised or format).template %}

// One thread reads a row of A from global memory, and multiplies its entries by a column of B. This is slow, and rare.
DEVICE float sum_of_entries(const Params& p, u32 row, u32 column) {
  const u32* const first_rows = reinterpret_cast<const u32*>(p.strips);
  u32 strip = 0;
  NO_UNROLL while (first_rows[strip] != row / 16 * 16) strip++;
  const u32 row_in_tile = strip % 4 * 16 + row % 16;
  float sum = 0;
  NO_UNROLL for (u32 k_tile = 0; k_tile < p.k_tiles && sum == sum; k_tile++) {  // NaN is final
    const u32 tile = strip / 4 * p.k_tiles + k_tile;
    for_each_weight(reinterpret_cast<const u8*>(p.tiles + p.offsets[tile]), row_in_tile, [&](u32 in_tile, u16 weight) {
      const u32 k = k_tile * TILE + in_tile;
{% if quantised and plan.name == "tile_2_4" %}
      const u32 tiles = p.row_tiles * p.k_tiles, *const numbers = p.offsets + tiles + 1, mask = p.has_fillers ? numbers[tile] : 0;
      if (mask && numbers[tiles + u64(mask - 1) * 128 + 2 * row_in_tile + in_tile / 32] >> in_tile % 32 & 1) return;
{% endif %}
      if (k < p.depth) add_entry(sum, weight, p.call.b + k * p.b_row_stride + column * p.b_column_stride);
    });
  }
  return sum;
}
