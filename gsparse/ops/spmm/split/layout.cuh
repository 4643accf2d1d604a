// ---- The layout

constexpr u32 NONE = ~0u;

// What one warp does: several whole strips, or a share of one strip that its block works on together.
struct alignas(16) Task {
  u32 first, last;     // The warp's range of fragments.
  u32 strip;           // The strip of the first fragment.
  u16 piece, pieces;   // The block's rank among those that share the strip, and their number, or 0 for a lone warp.
};

struct Params {
{{ params.members("Params") }}
};

// A strip's bounds and rows. They are needed at its end, and prefetched at its start. These are plain loads, as ptxas
// would move ldg down to the first use.
struct Strip {
  static constexpr int SPAN = HEIGHT < 32 ? HEIGHT : 32;
  u32 index, end, rows[HEIGHT / SPAN];

  DEVICE Strip(const Params& p, u32 index) : index(index), end(p.ends[index]) {
    UNROLL for (int i = 0; i < HEIGHT / SPAN; i++) rows[i] = p.rows[u64(index) * HEIGHT + SPAN * i + threadIdx.x % SPAN];
  }
  // Returns the row of A at a position in the strip. All lanes must ask for positions within the same 32.
  DEVICE u32 row(u32 within) const { return shfl(within < 32 ? rows[0] : rows[HEIGHT / SPAN - 1], within); }
};

// A warp's sums for one strip and panel, as mma leaves them.
struct Tile { float at[HEIGHT / 16][PANEL / 8][4]; };

DEVICE u32 warp_memory(u32 warp) { return shared_address(shared_memory()) + warp * WARP_BYTES; }

// Adds a constant offset to a swizzled address, in at most one instruction. The swizzle permutes the 16-byte chunks of
// each 128 bytes by XOR, which avoids bank conflicts.
DEVICE u32 add_swizzled(u32 address, u32 offset) { return (address ^ offset % 128) + offset / 128 * 128; }
