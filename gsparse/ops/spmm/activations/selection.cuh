// ---- Which columns of A a block reads. Each thread tests up to GROUPS groups of 8 neighbouring rows of B.

using Group = Vector<u16, 8>;

// Loads 8 rows of the panel. Elements outside B keep their zeros.
DEVICE void load_group(const Params& p, Group (&group)[PANEL], u32 k, u32 column) {
  const u16* const b = reinterpret_cast<const u16*>(p.call.b) + k * p.b_row_stride + column * p.b_column_stride;
  if constexpr (B_ACCESS == Access::by_column) {
    UNROLL for (int n = 0; n < PANEL; n++) if (column + n < p.columns) group[n] = ldcg(reinterpret_cast<const Group*>(b + n * p.b_column_stride));
  } else if constexpr (B_ACCESS == Access::by_row) {
    UNROLL for (int i = 0; i < 8; i++) if (k + i < p.depth) {
      const auto row = ldcg(reinterpret_cast<const Vector<u16, PANEL>*>(b + i * p.b_row_stride));
      UNROLL for (int n = 0; n < PANEL; n++) group[n][i] = row[n];
    }
  } else {
    UNROLL for (int i = 0; i < 8; i++) UNROLL for (int n = 0; n < PANEL; n++)
      if (k + i < p.depth && column + n < p.columns) group[n][i] = b[i * p.b_row_stride + n * p.b_column_stride];
  }
}

// A block's slice of B with the threshold applied, and a list of the rows in which anything is left.
class Selection {
  u32* const counts;  // Each warp's number of kept rows.
  u16* const list;    // The kept rows, counted from the slice's first.
  u16* const values;  // The thresholded slice, column by column.
  const u32 pitch;

  // Returns a bit for each row of this thread that any column keeps: bit 4 g + i / 2 + 16 (i % 2) for row i of group g.
  DEVICE u32 stage(const Params& p, u32 first, u32 column) {
    const u32 length = min(p.slice, p.depth - first);
    Group groups[GROUPS][PANEL] = {};
    UNROLL for (int g = 0; g < GROUPS; g++)
      if (const u32 k = 8 * (g * THREADS + threadIdx.x); k < length) load_group(p, groups[g], first + k, column);

    u32 kept = 0;
    UNROLL for (int g = 0; g < GROUPS; g++) {
      if (const u32 k = 8 * (g * THREADS + threadIdx.x); k < length) UNROLL for (int n = 0; n < PANEL; n++) {
        auto pairs = bit_cast<Vector<u32, 4>>(groups[g][n]);
        UNROLL for (int i = 0; i < 4; i++) {
          kept |= pass_mask(pairs[i], p.limit) >> (15 - 4 * g - i);
          pairs[i] = apply_threshold(pairs[i], p.limit);
        }
        *reinterpret_cast<Vector<u32, 4>*>(values + n * pitch + k) = pairs;
      }
    }
    return kept;
  }

 public:
  u32 count = 0;

  DEVICE Selection(const Params& p, u8* memory)
      : counts(reinterpret_cast<u32*>(memory)), list(reinterpret_cast<u16*>(counts + WARPS)), values(list + p.slice), pitch(p.slice + 8) {}

  // Builds the list by a prefix sum over the threads. Its order is fixed, so equal operands give equal sums.
  DEVICE void build(const Params& p, u32 first, u32 column) {
    u32 kept = stage(p, first, column), end = popc(kept);
    UNROLL for (int distance = 1; distance < 32; distance *= 2) end = shfl_up_add(end, distance);
    if (threadIdx.x % 32 == 31) counts[threadIdx.x / 32] = end;
    sync_threads();
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      count += counts[warp];
      if (warp < threadIdx.x / 32) end += counts[warp];
    }
    while (kept) {
      const u32 bit = 31 - clz(kept);
      st_shared(shared_address(list + --end), u16(8 * (bit % 16 / 4 * THREADS + threadIdx.x) + bit % 4 * 2 + bit / 16));
      kept ^= 1u << bit;
    }
    sync_threads();
  }

  DEVICE u32 row(u32 place) const { return place < count ? list[place] : 0; }
  DEVICE u32 value(u32 place, u32 n) const { return place < count ? values[n * pitch + list[place]] : 0; }
};
