// Returns the number of rows in the bin. A bin that was launched without waiting for the survey is empty if the survey
// found malformed operands, or a C that is too large.
DEVICE u32 rows_of_bin(const Params& p) {
  if (p.size) return p.size;
  const u64 flaws = ldg(&p.tally->flaws), fewest_entries = ldg(&p.tally->fewest_entries);
  const u32 rows = ldg(p.tally->counting + p.bin);
  return flaws || fewest_entries > p.most_entries ? 0 : rows;
}

DEVICE u32 row_of_bin(const Params& p, u32 i) { return ldg(p.lists + u64(p.bin) * p.a.rows + i); }

// Loads entry i of B if it is wanted. It reads only the low half of a 64-bit index.
template <bool WithValue> DEVICE void load_entry_if(bool wanted, const Params& p, u32 i, u32& column, Value& value) {
  ldg_if(wanted, column, reinterpret_cast<const u32*>(p.b.columns + i));
  if constexpr (WithValue) ldg_if(wanted, value, p.b.values + i);
}
