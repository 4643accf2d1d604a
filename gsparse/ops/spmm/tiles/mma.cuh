// ---- Products by mma: each warp multiplies by itself, with B in registers

// The mma operands for 32 rows of a tile of B in shared memory.
struct BFragments {
  u32 of[N_TILES][4];

  // Returns what a lane must add to a buffer's address to get the constructor's `staged`.
  static DEVICE u32 lane_offset() { return B_BY_ROW ? threadIdx.x % 32 * 16 : swizzled(threadIdx.x % 8, threadIdx.x % 32 / 8); }

  DEVICE BFragments(u32 staged, int half) {
    UNROLL for (int n = 0; n < N_TILES; n++) {
      if constexpr (B_BY_ROW) ldmatrix_x4_trans(of[n], (staged ^ 8 * n / N_TILES * 16) + 1024 * n + 512 * half);
      else ldmatrix_x4(of[n], (staged ^ 64 * half) + 1024 * n);
    }
  }

  // Adds the product of a 16x16 fragment of A, which meets the first or second 16 of those rows.
  DEVICE void multiply(float (&sums)[N_TILES][4], const u32 (&a)[4], int second) const {
    UNROLL for (int n = 0; n < N_TILES; n++) mma(Element{}, sums[n], a, of[n][2 * second], of[n][2 * second + 1]);
  }

  DEVICE void multiply(Sums& sums, const u32 (&a)[4][4], int second) const { UNROLL for (int m = 0; m < 4; m++) multiply(sums[m], a[m], second); }
  static DEVICE void finish() {}
};

// A warp's swizzled tile in shared memory.
class DenseTile {
  const u32 my_row;

 public:
  DEVICE explicit DenseTile(u32 address) : my_row(keep_by_shfl(address + swizzled(threadIdx.x % 16, threadIdx.x % 32 / 16))) {}

  // Adds the tile's product with B. The tile may be overwritten as soon as this returns.
  DEVICE void multiply(u32 staged_b, Sums& sums) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const BFragments b(staged_b, half);
      UNROLL for (int second = 0; second < 2; second++) UNROLL for (int m = 0; m < 4; m++) {
        u32 a[4];
        ldmatrix_x4(a, (my_row ^ (64 * half + 32 * second)) + 2048 * m);
        b.multiply(sums[m], a, second);
      }
    }
    sync_warp();
  }
};

// Sums[m] holds the 8 rows from SUM_ROWS * m, and the 8 that lie LOWER_ROWS further on.
constexpr u32 SUM_ROWS = 16, LOWER_ROWS = 8;
