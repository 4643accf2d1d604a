// ---- Products by wgmma: the four warps that share a tile of B multiply together, asynchronously and straight from
// shared memory. Each supplies 16 rows of its own tile to each product.

// The address of 32 rows of a tile of B in shared memory.
struct BFragments {
  const u32 address;

  static DEVICE u32 lane_offset() { return 0; }
  DEVICE BFragments(u32 staged, int half) : address(staged + 64 * half) {}

  // Starts to add the product of 16 columns of A, which meet the first or second 16 of those rows.
  DEVICE void multiply(Sums& sums, const u32 (&a)[4][4], int second) const {
    wgmma_fence();
    UNROLL for (int m = 0; m < 4; m++) wgmma(Element{}, sums[m], a[m], wgmma_descriptor(address + 32 * second, 1024));
    wgmma_commit_group();
    wgmma_wait_group<1>();
  }

  static DEVICE void finish() { wgmma_wait_group<0>(); }
};

// A warp's swizzled tile in shared memory. The four tiles adjoin, so a product that takes 8 rows of every 32 gives
// each warp rows of its own tile alone. The fence and barrier that B needs cover them too.
class DenseTile {
  const u32 first_tile;

 public:
  DEVICE explicit DenseTile(u32 address) : first_tile(address - threadIdx.x / 32 % 4 * WORKSPACE_BYTES) {}

  // Adds the tile's product with B. The tile may be overwritten as soon as this returns.
  DEVICE void multiply(u32 staged_b, Sums& sums) const {
    // The shuffle stops ptxas from computing the 16 descriptors ahead of the loop, where they would spill.
    const u64 a = wgmma_descriptor(shfl(first_tile, 0), 4096).bits, b = wgmma_descriptor(staged_b, 1024).bits;
    wgmma_fence();
    UNROLL for (int k = 0; k < 4; k++) UNROLL for (int m = 0; m < 4; m++)
      wgmma(Element{}, sums[m], WgmmaDescriptor{a + (1024 * m + 32 * k) / 16}, WgmmaDescriptor{b + 32 * k / 16});
    wgmma_commit_group();
    wgmma_wait_group<0>();
  }
};

// Sums[m] holds the 8 rows from SUM_ROWS * m, and the 8 that lie LOWER_ROWS further on.
constexpr u32 SUM_ROWS = WORKSPACE_BYTES ? 8 : 16, LOWER_ROWS = WORKSPACE_BYTES ? 32 : 8;
