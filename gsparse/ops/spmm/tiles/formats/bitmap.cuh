// ---- tile_bitmap: 512 bytes of bitmap, then the values. Each lane gathers its own fragments.
//
// A lane's weights come in quads, which fill two registers. Values are ordered [16 columns][16 rows][quad][lane], so
// that a warp's loads fall close together and seldom share a bank. The two registers' values lie back to back, so one
// address serves four loads:
//
//     second value, first value | first value, second value      of which only those that exist are stored
//            register 0                register 1
//
// A lane has a word of the bitmap for each 16 rows. Its bytes stand for the four places in a quad, and their bits for
// the eight quads.

// How many values each register has, in fields of two bits: byte m of of[register][quad % 2] holds those of 16 rows m.
struct Counts {
  u32 of[2][2];

  DEVICE explicit Counts(const Vector<u32, 4>& bitmap) {
    UNROLL for (int r = 0; r < 2; r++) {
      const u32 upper = prmt(bitmap[0], bitmap[1], 0x5140 + 0x2222 * r), lower = prmt(bitmap[2], bitmap[3], 0x5140 + 0x2222 * r);
      const u32 left = prmt(upper, lower, 0x5410), right = prmt(upper, lower, 0x7632);
      UNROLL for (int quad = 0; quad < 2; quad++) of[r][quad] = (left >> quad & 0x55555555) + (right >> quad & 0x55555555);
    }
  }
};

// Two registers from the values round `split`. The bytes of `present` are 0 or 2^scale.
// A loaded value has two bytes of zeros above it, so one pick both places and clears, and its selector happens to be
// linear in a register's two bits: 0x2222 for neither, 0x6610 for the left, 0x1022 for the right and 0x5410 for both.
DEVICE void gather_quad(u32* a, u32 split, u32 present, int scale) {
  const u32 weights = 0xee0043ee >> scale;
  a[0] = prmt(shared_at<u16>(split - 2), shared_at<u16>(split - 4), dp2a_lo(weights, present, 0x2222));
  a[1] = prmt(shared_at<u16>(split), shared_at<u16>(split + 2), dp2a_hi(weights, present, 0x2222));
}

class Decoder {
  const u32 my_bits = held(threadIdx.x % 32 * 16);
  const Scan scan{};

 public:
  DEVICE explicit Decoder(u32) {}
  DEVICE void finish(Sums&) const {}

  template <class AwaitB> DEVICE void multiply(Feed& feed, Sums& sums, AwaitB await_b) const {
    const u32 staged_b = await_b(), tile = feed.wait();
    const Vector<u32, 4> bitmap = shared_at<Vector<u32, 4>>(tile + my_bits);
    const Counts counts(bitmap);
    u32 values = tile + 512;
    UNROLL for (int half = 0; half < 2; half++) {
      const BFragments b(staged_b, half);
      UNROLL for (int second = 0; second < 2; second++) {
        // One scan over counts packed in bytes gives the offsets of four quads, with no popcount.
        const int shift = 4 * half + 2 * second;
        u32 before[2], after[2], a[4][4];
        UNROLL for (int quad = 0; quad < 2; quad++) before[quad] = counts.of[0][quad] >> shift & 0x03030303, after[quad] = counts.of[1][quad] >> shift & 0x03030303;
        Places places[2];
        scan(places, before, after);
        UNROLL for (int m = 0; m < 4; m++) UNROLL for (int quad = 0; quad < 2; quad++) {
          gather_quad(a[m] + 2 * quad, places[quad].split(m, values), bitmap[m] >> shift & 0x01010101 << quad, quad);
          values = places[quad].end(m, values);
        }
        b.multiply(sums, a, second);
      }
    }
    feed.refill();
    BFragments::finish();
  }
};
