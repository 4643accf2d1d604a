// ---- The layout, and who owns what

enum class Level { thread, warp, block };
constexpr int WARP_THREADS = 32 / LANES, SIBLINGS = INTERLEAVE ? WARP_THREADS : 1;
constexpr int PANEL = VECTORS * LANES * VECTOR, SUMS = BUNDLE * VECTORS * VECTOR;
using Elements = Vector<Element, VECTOR>;
using Sums = Vector<Sum, SUMS>;  // [row of the bundle][vector][column]

// One of the sums that make up a split row.
struct alignas(16) Piece { u32 row, first, count, counter; };

// A seat is the place of a box's thread, or of its team, in the grid. Each pass of a block has seats of its own.
struct Part {
  const u8* columns;        // for each slot
  const u8* values;         // for each slot and row of a bundle
  const u8* marks;          // BITMAP: a bit for each slot within a box that ends a row
  const u32* first_passes;  // for each block, unless each has one
  u32 seats;                // the later ones are vacant
  u16 team_bits;            // 2^team_bits threads share a box
  u16 routine;
  Sequence<KINKS> offsets;  // for each set of siblings: its first step
  Sequence<0> boxes;        // for each seat. TOTAL: its target. BITMAP: twice the index of its first, plus 1 if it ends a sum
  Sequence<0> extra;        // TOTAL: for each seat, the base of relative columns. BITMAP: the targets
};

struct Params {
  Operands call;
  const Piece* pieces;
  const u32* members;        // the rows of each bundle, if they were sorted
  const u32* addend_rows;    // for each row, where an earlier kernel left its sums in scratch memory, or ~0
  u64 skipped;               // the bytes before the partial sums, or with atomics the words before the counters
  alignas(8) Pitch b_pitch;  // the bytes from one row of B to the next
  i64 b_column_stride, c_row_stride, c_column_stride;
  u32 rows, columns;         // of C
  u32 stream_c;
  alignas(8) u32 first_block[PARTS];  // falling: the longest rows start first, and the short ones fill in
  Part parts[PARTS];
};

DEVICE u32 my_thread(u32 pass) { return (pass * blockDim.x + threadIdx.x) / LANES; }
DEVICE u32 my_panel() { return WHOLE ? 0 : blockIdx.z * gridDim.y + blockIdx.y; }
// A lane's vectors lie LANES vectors apart, so that each load of a thread is contiguous.
DEVICE u32 my_column() { return my_panel() * PANEL + threadIdx.x % LANES * VECTOR; }

// Where B and C are contiguous and one WHOLE panel wide, their bounds and strides are constants.
DEVICE bool has_column(const Params& p) { return WHOLE || my_column() < p.columns; }
DEVICE i64 column_stride(i64 given) { return WHOLE || VECTOR > 1 ? 1 : given; }

DEVICE void operator+=(Sums& sums, const Sums& more) { UNROLL for (int i = 0; i < SUMS; i++) sums[i] += more[i]; }
