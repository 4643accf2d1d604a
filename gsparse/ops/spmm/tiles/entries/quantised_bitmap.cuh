// Calls `use` with the column and the bits of each weight in one row of a tile.
template <class Use> DEVICE void for_each_weight(const u8* tile, u32 row, Use use) {
  constexpr u32 PER_WORD = 32 / CODE_BITS;
  const u8* const bitmap = tile + 2 * TILE * GROUPS;
  NO_UNROLL for (u32 lane = row % 8 * 4; lane < row % 8 * 4 + 4; lane++) {
    NO_UNROLL for (u32 i = 0, position = 0; i < 128; i++) {
      const u32 quad = i / 4, lower = i / 2 % 2, second = i % 2 == lower, marked = (quad + lower) % 32;
      if (!(bitmap[16 * lane + marked / 8 * 4 + 2 * lower + second] >> marked % 8 & 1)) continue;
      if (quad / 2 % 4 * 2 + lower == row / 8) {
        const u32 column = quad / 8 * 16 + quad % 2 * 8 + lane % 4 * 2 + second;
        use(column, dequantised(tile, row, column, bitmap + 512, (position / PER_WORD * 32 + lane) * PER_WORD + position % PER_WORD));
      }
      position++;
    }
  }
}
