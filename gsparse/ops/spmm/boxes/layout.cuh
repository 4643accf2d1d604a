// ---- The layout of a matrix, and the work of each thread

enum class Level { thread, warp, block };
constexpr int WARP_THREADS = 32 / LANES, SIBLINGS = INTERLEAVE ? WARP_THREADS : 1;
constexpr int PANEL = VECTORS * LANES * VECTOR, SUMS = BUNDLE * VECTORS * VECTOR;
using Elements = Vector<Element, VECTOR>;
using Sums = Vector<Sum, SUMS>;  // [row of the bundle][vector][column]

// One of the partial sums of a row that is split between boxes.
struct alignas(16) Piece { u32 row, first, count, counter; };

// A worker is the thread, or the team of threads, that runs one box. Each pass of a block has workers of its own.
struct Part {
{{ params.members("Part") }}
};

struct Params {
{{ params.members("Params") }}
};

DEVICE u32 thread_index(u32 pass) { return (pass * blockDim.x + threadIdx.x) / LANES; }
DEVICE u32 panel_index() { return WHOLE ? 0 : blockIdx.z * gridDim.y + blockIdx.y; }
// A lane's vectors lie LANES vectors apart, so that each load of a thread is contiguous.
DEVICE u32 first_column() { return panel_index() * PANEL + threadIdx.x % LANES * VECTOR; }

// With WHOLE, B and C are contiguous and exactly one panel wide, so their bounds and strides are constants.
DEVICE bool has_column(const Params& p) { return WHOLE || first_column() < p.columns; }
DEVICE i64 column_stride(i64 given) { return WHOLE || VECTOR > 1 ? 1 : given; }

DEVICE void operator+=(Sums& sums, const Sums& more) { UNROLL for (int i = 0; i < SUMS; i++) sums[i] += more[i]; }
