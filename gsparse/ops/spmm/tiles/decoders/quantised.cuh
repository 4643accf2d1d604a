// ---- Quantised weights. A code is an integer plus ZERO_CODE, and a tile begins with the scales of its rows.
//
// No conversion instruction is needed. With the right bits above it, a code already is a 16-bit number that is linear in
// it. One exact multiply-add leaves the integer, and a second rounds its product with the scale, two weights at a time.

[[maybe_unused]] constexpr u32 ZERO_CODE = 1 << (CODE_BITS - 1), SCALE_BYTES = 2 * TILE * GROUPS, BOTH = 0x00010001;

// A code, joined with the bits `above`, is a number x for which x * factor + offset is the code's integer.
struct Dequantiser { u32 above, factor, offset; };
{% if precision.name == "fp16" %}
constexpr Dequantiser LOW_BITS = {0x6400, 0x3c00, 0xe400 + ZERO_CODE};  // 1024 + code
{% elif quantised.quantisation.bits == 4 %}
constexpr Dequantiser LOW_BITS = {0x4300, 0x3f80, 0xc308};  // 128 + code
{% else %}
// bf16 has only seven bits of fraction, but its 256 smallest numbers are evenly spaced. Times 2^127, they give the
// integer over 64, which the scale makes good.
constexpr Dequantiser LOW_BITS = {0x0000, 0x7f00, 0xc000};
{% endif %}

// The scales of a lane's upper and lower row in each strip m.
class Scales {
  Vector<u32, 4> pairs;

 public:
  static DEVICE u32 lane_offset() { return threadIdx.x % 32 / 4 * 16; }

  DEVICE void load(u32 mine, int half) {
    if (half >= GROUPS) return;
    pairs = shared_at<Vector<u32, 4>>(mine + 2 * TILE * half);
    if (LOW_BITS.above == 0) UNROLL for (int m = 0; m < 4; m++) pairs[m] = hfma2(Element{}, pairs[m], 0x4280 * BOTH, 0);
  }

  DEVICE u32 weights(u32 codes, Dequantiser dequantiser, int m, int lower) const {
    const u32 integers = hfma2(Element{}, codes, dequantiser.factor * BOTH, dequantiser.offset * BOTH);
    return hfma2(Element{}, integers, broadcast_half(pairs[m], lower), 0x8000 * BOTH);
  }
};
