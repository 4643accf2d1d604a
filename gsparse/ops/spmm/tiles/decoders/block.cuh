// ---- tile_block: 32 bytes of bitmap over blocks of 4x4, then the blocks that are not empty, 32 bytes each.
// Both are ordered [16 columns][16 rows][register][quarter of its 8x8]. An empty fragment is not multiplied.

class Decoder {
  const u32 lane = threadIdx.x % 32;
  const u32 my_quarter = keep_by_shfl(1u << (lane / 16 * 2 + lane % 4 / 2)), my_pair = keep_by_shfl(lane / 4 % 4 * 8 + lane % 2 * 4);

 public:
  DEVICE explicit Decoder(u32) {}
  DEVICE void finish(Sums&) const {}

  template <class WaitForB> DEVICE void multiply(TileLoader& loader, Sums& sums, WaitForB wait_for_b) const {
    const u32 staged_b = wait_for_b();
    const u32 tile = loader.wait();
    u32 blocks = tile + 32 + my_pair;
    UNROLL for (int half = 0; half < 2; half++) {
      const Vector<u32, 4> bitmap = shared_at<Vector<u32, 4>>(tile + 16 * half);
      const BFragments b(staged_b, half);
      UNROLL for (int word = 0; word < 4; word++) {
        UNROLL for (int fragment = 0; fragment < 2; fragment++) {
          if (!(bitmap[word] & 0xffffu << 16 * fragment)) continue;
          u32 a[4] = {};
          UNROLL for (int i = 0; i < 4; i++) {
            const u32 bit = my_quarter << (16 * fragment + 4 * i);
            if (bitmap[word] & bit) a[i] = shared_at<u32>(blocks + 32 * popc(bitmap[word] & (bit - 1)));
          }
          b.multiply(sums[word % 2 * 2 + fragment], a, word / 2);
        }
        blocks += 32 * popc(bitmap[word]);
      }
    }
    loader.release();
  }
};
