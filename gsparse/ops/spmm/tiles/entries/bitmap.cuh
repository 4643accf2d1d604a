// Calls `use` with the column and the bits of each weight in one row of a tile.
template <class Use> DEVICE void for_each_weight(const u8* tile, u32 row, Use use) {
  const u16* values = reinterpret_cast<const u16*>(tile + 512);
  NO_UNROLL for (u32 i = 0; i < TILE * TILE / 4; i++) {
    const u32 lane = i % 32, quad = i / 256 * 2 + i / 32 % 2, m = i / 64 % 4;
    const u32 present = reinterpret_cast<const u32*>(tile)[4 * lane + m] >> quad & 0x01010101;
    if (m == row / 16 && lane / 4 == row % 8) {
      const u32 lower = row / 8 % 2, column = 8 * quad + lane % 4 * 2;
      const u32 first = present >> 16 * lower & 1, second = present >> (16 * lower + 8) & 1;
      const u16* split = values + popc(present & 0xffff);
      if (first) use(column, lower ? split[0] : split[-1]);
      if (second) use(column + 1, lower ? split[first] : values[0]);
    }
    values += popc(present);
  }
}
