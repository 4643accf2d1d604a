// Calls `use` with the column and the bits of each weight in one row of a tile, fillers included.
template <class Use> DEVICE void for_each_weight(const u8* tile, u32 row, Use use) {
  const u32 m = row / 16, lower = row / 8 % 2;
  const u32* const planes = reinterpret_cast<const u32*>(tile + 2 * TILE * GROUPS);
  NO_UNROLL for (u32 i = 0; i < TILE / 2; i++) {
    const u32 four = i / 2, second = i % 2, half = four / 8, lane = row % 8 * 4 + four % 4;
    const auto bit = [&](u32 plane) { return planes[32 * plane + row % 8 * 4 + four / 4] >> (16 * lower + four % 4 * 4 + m) & 1; };
    const u32 column = 4 * four + (second ? 2 + bit(2) - (bit(1) > bit(2)) : bit(0) + 2 * (bit(1) & bit(2)));
    const u32 reg = four / 4 % 2 * 2 + lower;
    const u32 index = CODE_BITS == 8 ? ((2 * half + m / 2) * 32 + lane) * 16 + m % 2 * 8 + 2 * reg + second : (32 * half + lane) * 32 + 8 * m + 4 * second + reg;
    use(column, dequantised(tile, row, column, reinterpret_cast<const u8*>(planes + 96), index));
  }
}
