// ---- An array of 32-bit numbers, stored as a formula plus a table of its residuals.
// `fetch` starts the table's load and `value` uses it, so that several loads can be in flight.

{% if flag.arithmetic %}
// The formula is a line with up to N breakpoints, and the table is narrow and may repeat.
struct Breakpoint {
{{ params.members("Breakpoint") }}
};
template <int N> struct Breakpoints { Breakpoint of[N]; };
template <> struct Breakpoints<0> {};

struct Line {
{{ params.members("Line") }}
};

template <int N> struct CompactArray : Line, Breakpoints<N> {
  DEVICE u32 byte_of(u32 i) const { return (i - period * u32(u64(i) * reciprocal >> 32)) * width; }
  DEVICE u32 fetch(u32 i) const { return table ? ldg(table + byte_of(i) / 4) : 0; }

  DEVICE u32 value(u32 i, u32 fetched) const {
    u32 x = base + slope * i + u32(u64(fraction) * i >> 32);
    if constexpr (N > 0) {
      UNROLL for (int k = 0; k < N; k++) x += (max(i, this->of[k].at) - this->of[k].at) * this->of[k].change;
    }
    return x + (fetched >> byte_of(i) % 4 * 8 & u32((u64(1) << 8 * width) - 1));
  }
};
{% else %}
// The array is a line if its numbers lie on one, and else a table.
template <int> struct CompactArray {
{{ params.members("CompactArray<0>") }}

  DEVICE u32 fetch(u32 i) const { return table ? ldg(table + i) : 0; }
  DEVICE u32 value(u32 i, u32 fetched) const { return base + slope * i + fetched; }
};
{% endif %}
