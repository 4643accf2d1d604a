// ---- An array of 32-bit numbers: a line if they lie on one, and else a table.
// A number is fetched first and worked out later, so that several loads can be on their way.

template <int> struct Sequence {
{{ params.members("Sequence<0>") }}

  DEVICE u32 fetch(u32 i) const { return table ? ldg(table + i) : 0; }
  DEVICE u32 value(u32 i, u32 fetched) const { return base + slope * i + fetched; }
};
