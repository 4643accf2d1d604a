// ---- An array of 32-bit numbers as a formula: a line with up to N kinks, plus a narrow table that may repeat.
// A number is fetched first and worked out later, so that several loads can be on their way.

struct Kink {
{{ params.members("Kink") }}
};
template <int N> struct Kinks { Kink of[N]; };
template <> struct Kinks<0> {};

struct Line {
{{ params.members("Line") }}
};

template <int N> struct Sequence : Line, Kinks<N> {
  DEVICE u32 byte_of(u32 i) const { return (i - period * u32(u64(i) * reciprocal >> 32)) * width; }
  DEVICE u32 fetch(u32 i) const { return table ? ldg(table + byte_of(i) / 4) : 0; }

  DEVICE u32 value(u32 i, u32 fetched) const {
    u32 x = base + slope * i + u32(u64(fraction) * i >> 32);
    if constexpr (N > 0) {
      UNROLL for (int k = 0; k < N; k++) x += (max(i, this->of[k].at) - this->of[k].at) * this->of[k].turn;
    }
    return x + (fetched >> byte_of(i) % 4 * 8 & u32((u64(1) << 8 * width) - 1));
  }
};
