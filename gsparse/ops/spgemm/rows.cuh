// A bin that the host launched without waiting for the survey serves nothing if the survey found cause to refuse.
DEVICE u32 rows_of_bin(const Params& p) {
  if (p.size) return p.size;
  const u64 flaws = load_constant(&p.tally->flaws), fewest_entries = load_constant(&p.tally->fewest_entries);
  const u32 rows = load_constant(p.tally->counting + p.bin);
  return flaws || fewest_entries > p.most_entries ? 0 : rows;
}

DEVICE u32 row_of_bin(const Params& p, u32 i) { return load_constant(p.lists + u64(p.bin) * p.a.rows + i); }

// Entry i of B, if it is wanted. Of a wide index, the low half comes first.
template <bool WithValue> DEVICE void load_entry_if(bool wanted, const Params& p, u32 i, u32& column, Value& value) {
  load_constant_if(wanted, column, reinterpret_cast<const u32*>(p.b.columns + i));
  if constexpr (WithValue) load_constant_if(wanted, value, p.b.values + i);
}
