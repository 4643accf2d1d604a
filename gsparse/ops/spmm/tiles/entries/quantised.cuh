// Returns the bits of the weight whose code is number `index` of `codes`. They are never 0.
DEVICE u16 dequantised(const u8* tile, u32 row, u32 column, const u8* codes, u32 index) {
  const int code = codes[index * CODE_BITS / 8] >> index * CODE_BITS % 8 & (1 << CODE_BITS) - 1;
  const Element scale = reinterpret_cast<const Element*>(tile)[column * GROUPS / TILE * TILE + row % 8 * 8 + row / 8];
  Element weight;
  narrow(weight, (code - (1 << (CODE_BITS - 1))) * widen(scale));
  return weight.bits ? weight.bits : 0x8000;
}
