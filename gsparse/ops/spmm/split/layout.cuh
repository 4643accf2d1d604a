// ---- The layout

constexpr u32 NONE = ~0u;

// What one warp does: several whole strips, or a share of one strip that its block works on together.
struct alignas(16) Task {
  u32 first, last;     // its fragments
  u32 strip;           // that of the first
  u16 piece, pieces;   // its block's rank among those that share the strip, and their number. 0 if it works alone
};

struct Params {
  Operands call;
  const Task* tasks;
  const u32* ends;      // for each strip: where its fragments end
  const u32* rows;      // [strip][HEIGHT]: the rows of A, or NONE
  const u32* heads;     // [task][STAGES][16]: the columns of its first fragments again, which need not wait for the task
  const u8* columns;    // [fragment][16] of u32: the rows of B, or NONE
  const u8* values;     // [fragment][HEIGHT / 16][lane]: 16 bytes, the lane's operand of mma
  const u8* present;    // a bit for each of those values that is an entry of A, highest bit first
  alignas(8) Pitch b_pitch, c_pitch;  // the bytes from one row to the next
  i64 b_column_stride, c_column_stride;
  u64 pieces;           // where the pieces of split strips begin in scratch memory
  u32 width;            // of B and C
  u32 blocks;           // for each panel
  u32 handed_on;        // whether the sums go to scratch memory, as [strip][HEIGHT][width], and not to C
};

// What a warp needs when a strip ends, loaded when it begins. These are plain loads, as ptxas would move constant
// ones down to their first use.
struct Strip {
  static constexpr int SPAN = HEIGHT < 32 ? HEIGHT : 32;
  u32 index, end, rows[HEIGHT / SPAN];

  DEVICE Strip(const Params& p, u32 index) : index(index), end(p.ends[index]) {
    UNROLL for (int i = 0; i < HEIGHT / SPAN; i++) rows[i] = p.rows[u64(index) * HEIGHT + SPAN * i + threadIdx.x % SPAN];
  }
  // A warp's lanes ask for rows of the same 32.
  DEVICE u32 row(u32 within) const { return shfl(within < 32 ? rows[0] : rows[HEIGHT / SPAN - 1], within); }
};

// A warp's sums for one strip and panel, as mma leaves them.
struct Tile { float at[HEIGHT / 16][PANEL / 8][4]; };

DEVICE u32 warp_memory(u32 warp) { return shared_address(shared_memory()) + warp * WARP_BYTES; }

// Layouts in shared memory permute the 16-byte chunks of each 128 bytes by XOR, which keeps accesses in different
// banks. This adds a constant offset in such a layout to a lane's own address, in at most one instruction.
DEVICE u32 moved(u32 address, u32 offset) { return (address ^ offset % 128) + offset / 128 * 128; }
