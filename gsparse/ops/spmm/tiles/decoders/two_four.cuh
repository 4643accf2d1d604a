// ---- tile_2_4: two of every four columns, already in the order of the sparse tensor cores' operands.
// A tile is [32 columns][16 rows][lane] fragments of 16 bytes, then 16 bytes for each lane that name the kept columns.

class Decoder {
  const u32 lane_offset = keep_by_shfl(threadIdx.x % 32 * 16);

 public:
  DEVICE explicit Decoder(u32) {}
  DEVICE void finish(Sums&) const {}

  template <class WaitForB> DEVICE void multiply(TileLoader& loader, Sums& sums, WaitForB wait_for_b) const {
    const u32 staged_b = wait_for_b();
    const u32 mine = loader.wait() + lane_offset;
    const Vector<u32, 4> columns = shared_at<Vector<u32, 4>>(mine + 4096);
    auto multiply_half = [&]<int HALF>() {
      const BFragments b(staged_b, HALF);
      UNROLL for (int m = 0; m < 4; m++) {
        const Vector<u32, 4> a = shared_at<Vector<u32, 4>>(mine + 512 * (4 * HALF + m));
        UNROLL for (int n = 0; n < N_TILES; n++) mma_sp<HALF>(Element{}, sums[m][n], a.at, b.of[n], columns[m]);
      }
    };
    multiply_half.template operator()<0>();
    multiply_half.template operator()<1>();
    loader.release();
  }
};
