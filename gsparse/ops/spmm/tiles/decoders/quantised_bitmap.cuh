// ---- tile_bitmap, quantised: the scales | 512 bytes of bitmap | the codes.
//
// Each lane has a stream of codes of its own, which runs down one bank of shared memory, so no sum over the warp is
// needed to find them and no two loads conflict. The streams are padded to the longest.
//
// A lane's weights come in 32 quads, [16 columns][16 rows][8 columns], which fill two registers each. Their codes lie
// back to back round the quad's split, so one window of four codes serves both:
//
//     second code, first code | first code, second code      of which only those that exist are stored
//            register 0                register 1
//
// Bit n % 8 of the bytes of a lane's word n / 8 marks the four weights between splits n - 1 and n: those of quad n's
// register 0, then those of the register 1 before it. So one dot product leads from each split to the next.

class Decoder {
  const u32 my_scales = keep_by_shfl(Scales::lane_offset()), my_bits = keep_by_shfl(SCALE_BYTES + threadIdx.x % 32 * 16), my_bank = keep_by_shfl(threadIdx.x % 32 * 4);

  // Returns the four bits of split n as bytes of 0 or 2^(n % 2), so that two neighbouring splits share a shift.
  static DEVICE u32 present(const Vector<u32, 4>& bitmap, int n) { return bitmap[n / 8 % 4] >> (n & 6) & 0x01010101 << n % 2; }

  // Returns the four codes that begin at this bit of the lane's bank, a byte each.
  DEVICE u32 window(u32 bit) const {
    const u32 address = lop3_select(my_bank, 4 * bit, 127), codes = funnelshift_r(shared_at<u32>(address), shared_at<u32>(address + 128), bit);
    return CODE_BITS == 8 ? codes : prmt(codes, codes >> 4, 0x5140) & 0x0f0f0f0f;
  }

  // One prmt places a register's codes, or those of zero, and the bits above them. With two bytes that hold zero's code,
  // its selector can be linear in the register's two bits:
  //
  //                  neither   left     right    both
  //     register 0   0x6565    0x6461   0x6165   0x6061
  //     register 1   0x6464    0x6562   0x6264   0x6362
  static DEVICE u32 place_codes(u32 codes, const Vector<u32, 4>& bitmap, int n, int second) {
    const u32 selector = second ? dp2a_hi(0xfe0000fe >> (n + 1) % 2, present(bitmap, n + 1), 0x6464) : dp2a_lo(0xfc00fefc >> n % 2, present(bitmap, n), 0x6565);
    return prmt(codes, LOW_BITS.above << 8 | ZERO_CODE * 0x0101, selector);
  }

 public:
  DEVICE explicit Decoder(u32) {}
  DEVICE void finish(Sums&) const {}

  template <class WaitForB> DEVICE void multiply(TileLoader& loader, Sums& sums, WaitForB wait_for_b) const {
    const u32 staged_b = wait_for_b(), tile = loader.wait();
    const Vector<u32, 4> bitmap = shared_at<Vector<u32, 4>>(tile + my_bits);
    // Tiles are whole lines of 128 bytes. The first window may reach into the bitmap, and the last a line past the end.
    u32 bit = (tile + SCALE_BYTES + 512) / 4 - 2 * CODE_BITS;
    Scales scales;
    UNROLL for (int half = 0; half < 2; half++) {
      const BFragments b(staged_b, half);
      scales.load(tile + my_scales, half);
      UNROLL for (int second = 0; second < 2; second++) {
        u32 a[4][4];
        UNROLL for (int m = 0; m < 4; m++) UNROLL for (int quad = 0; quad < 2; quad++) {
          const int n = 16 * half + 8 * second + 2 * m + quad;
          bit = dp4a(present(bitmap, n), (n ? 0x01010101 : 0x0101) * (CODE_BITS >> quad), bit);
          const u32 codes = window(bit);
          UNROLL for (int r = 0; r < 2; r++) a[m][2 * quad + r] = scales.weights(place_codes(codes, bitmap, n, r), LOW_BITS, m, r);
        }
        b.multiply(sums, a, second);
      }
    }
    loader.release();
    BFragments::finish();
  }
};
