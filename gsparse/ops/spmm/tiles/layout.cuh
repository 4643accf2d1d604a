// ---- The problem, and how it is shared out

constexpr int TILE = 64, PANEL = 8 * N_TILES;  // a warp multiplies TILE x TILE weights by TILE x PANEL of B at a time
constexpr u32 B_TILE_BYTES = TILE * PANEL * 2;
using Sums = float[4][N_TILES][4];  // [16 rows][8 columns][as mma leaves them]
using Strips = Vector<u32, 4>;      // the row of A at which each 16 rows of a tile begin

// A division takes some 25 dependent instructions, at a block's start, where nothing hides them. This takes two.
struct Divisor {
  u32 value, reciprocal, shift;  // exact below 2^31

  DEVICE operator u32() const { return value; }
  friend DEVICE u32 operator/(u32 x, const Divisor& by) { return u64(x) * by.reciprocal >> by.shift; }
  friend DEVICE u32 operator%(u32 x, const Divisor& by) { return x - x / by * by.value; }
};

struct Params {
  Operands call;
  const uint4* tiles;    // row of tiles by row of tiles
  const Strips* strips;  // of each row of tiles
  const u32* offsets;    // of each tile, and of the end
  i64 b_row_stride, b_column_stride, c_row_stride, c_column_stride;
  u32 rows, depth, columns;  // M, K and N
  u32 row_tiles, k_tiles;
  u32 slot_bytes;            // for each tile in a warp's ring
  Divisor panels;
  Divisor cluster;           // the blocks in a cluster, which share one row block
  Divisor steps;             // in a row of tiles; each covers k_warps tiles
  Divisor share, more;       // a block takes `share` steps, and the first `longer` blocks one more
  u32 longer, k_warps, stages;
  u32 reused_bytes;          // of shared memory, which the sums overwrite
  u32 has_fillers;           // whether their masks follow the offsets

  DEVICE u32 first_step(u32 block) const { return block * share + min(block, longer); }
  DEVICE u32 block_of(u32 step) const { return step < longer * more ? step / more : (step - longer) / share; }
};

// Rows of 128 bytes whose 16-byte pieces are permuted, so that the same piece of 8 rows covers all banks.
DEVICE u32 swizzled(u32 row, u32 piece) { return row * 128 + ((piece ^ row) & 7) * 16; }

// The kernels are bound by the instructions they issue, and ptxas would derive addresses afresh for each tile.
// It cannot see through a shuffle.
DEVICE u32 held(u32 x) { return shfl(x, threadIdx.x % 32); }
