// Calls `use` with the column and the bits of each weight in one row of a tile.
template <class Use> DEVICE void for_each_weight(const u8* tile, u32 row, Use use) {
  NO_UNROLL for (u32 bank = 0; bank < 32; bank++) {
    NO_UNROLL for (u32 round = 0, reached = 0; round < tile[bank] && reached <= row; round++) {
      const u8* group = tile + 32;
      NO_UNROLL for (u32 other = 0; other < 32; other++) group += 16 * min(u32(tile[other]), round + (other < bank));
      const u32 places = reinterpret_cast<const u32*>(group)[3];
      NO_UNROLL for (u32 i = 0; i < 6; i++) {
        reached += places >> (i % 3 * 8 + i / 3 * 4) & 15;
        if (reached == row) use((bank / 4 ^ row % 8) * 8 + bank % 4 * 2 + (places >> (24 + i) & 1), reinterpret_cast<const u16*>(group)[i]);
      }
    }
  }
}
