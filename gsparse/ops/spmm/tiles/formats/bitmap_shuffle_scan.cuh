// ---- Sums over a warp's lanes by shuffles, since an mma would wait for the warpgroup's products

// For one quad of each 16 rows m: the address of a lane's split, and of the warp's end, if the values begin at `base`.
struct Places {
  u32 splits, totals;

  DEVICE u32 split(int m, u32 base) const { return dp4a(splits, 2u << 8 * m, base); }
  DEVICE u32 end(int m, u32 base) const { return dp4a(totals, 2u << 8 * m, base); }
};

struct Scan {
  // Byte m of `before` and `after` counts a quad's values on either side of its split.
  DEVICE void operator()(Places (&places)[2], const u32 (&before)[2], const u32 (&after)[2]) const {
    UNROLL for (int quad = 0; quad < 2; quad++) {
      u32 ends = before[quad] + after[quad];
      UNROLL for (int distance = 1; distance < 32; distance *= 2) ends = shfl_up_add(ends, distance);
      places[quad] = {ends - after[quad], shfl(ends, 31)};
    }
  }
};
