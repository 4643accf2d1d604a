// Calls `use` with the column and the bits of each weight in one row of a tile.
template <class Use> DEVICE void for_each_weight(const u8* tile, u32 row, Use use) {
  const u32 m = row / 16, lower = row / 8 % 2;
  NO_UNROLL for (u32 i = 0; i < TILE / 2; i++) {
    const u32 four = i / 2, second = i % 2;
    const u32 places = reinterpret_cast<const u32*>(tile + 4096)[(row % 8 * 4 + four / 4) * 4 + m] >> (16 * lower + four % 4 * 4);
    const u32 fragment = (four / 8 * 4 + m) * 32 + row % 8 * 4 + four % 4;
    use(4 * four + (places >> 2 * second & 3), reinterpret_cast<const u16*>(tile)[8 * fragment + four / 4 % 2 * 4 + 2 * lower + second]);
  }
}
