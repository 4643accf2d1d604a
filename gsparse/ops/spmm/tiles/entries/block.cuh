// Calls `use` with the column and the bits of each weight in one row of a tile.
template <class Use> DEVICE void for_each_weight(const u8* tile, u32 row, Use use) {
  const u16* values = reinterpret_cast<const u16*>(tile + 32) + row % 4 * 4;
  NO_UNROLL for (u32 block = 0; block < 256; block++) {
    if (!(tile[block / 8] >> block % 8 & 1)) continue;
    if (block / 16 % 4 * 4 + block / 2 % 4 == row / 4) {
      NO_UNROLL for (u32 i = 0; i < 4; i++) use(block / 64 * 16 + block / 8 % 2 * 8 + block % 2 * 4 + i, values[i]);
    }
    values += 16;
  }
}
