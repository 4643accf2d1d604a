// ---- B: the warps on different rows share each tile of it, through two buffers in shared memory

constexpr bool B_BY_ROW = B_ACCESS == Access::by_row;

// Where the 16 bytes that begin at row k and column n lie in a buffer.
DEVICE u32 staged_at(u32 k, u32 n) { return B_BY_ROW ? (n / 8 * TILE + (k ^ n / N_TILES)) * 16 : swizzled(n, k / 8); }

class Stager {
  static constexpr u32 THREADS = 32 * ROW_WARPS, PIECES = B_BY_ROW ? N_TILES : TILE / 8, LINES = B_BY_ROW ? TILE : PANEL;
  static constexpr u32 LINES_AT_ONCE = THREADS / PIECES, COPIES = (LINES + LINES_AT_ONCE - 1) / LINES_AT_ONCE;
  const Params& p;
  const u32 buffers, thread, column0;
  u32 to, copies;  // this thread's first place in a buffer, and how many of its copies lie within B
  const Element* from;

  // For a B that cannot be copied in pieces, and for a last tile that is cut short, whose other rows become zero.
  DEVICE void copy_elements(u32 k0, u32 buffer) const {
    const u32 columns = min(p.columns - column0, u32(PANEL));
    _Pragma("unroll 4") for (u32 i = thread; i < columns * TILE; i += THREADS) {
      const u32 n = i / TILE, k = i % TILE;
      const Element* element = p.call.b + (k0 + k) * p.b_row_stride + (column0 + n) * p.b_column_stride;
      const u32 place = B_BY_ROW ? staged_at(k, n / 8 * 8) + n % 8 * 2 : staged_at(k, n) + k % 8 * 2;
      st_shared(buffers + buffer + place, k0 + k < p.depth ? ldcg(&element->bits) : 0);
    }
  }

 public:
  DEVICE Stager(const Params& p, u32 buffers, u32 panel, u32 first_tile) : p(p), buffers(buffers), thread(threadIdx.x % THREADS), column0(panel * PANEL) {
    const u32 line = thread / PIECES, piece = thread % PIECES * 8, k = B_BY_ROW ? line : piece, n = B_BY_ROW ? piece : line;
    const u32 columns = min(p.columns - column0, u32(PANEL)), lines = B_BY_ROW ? (n < columns) * TILE : columns;
    to = held(buffers + staged_at(k, n));
    copies = held((lines - min(line, lines) + LINES_AT_ONCE - 1) / LINES_AT_ONCE);
    from = keep_in_register(p.call.b + (first_tile * TILE + k) * p.b_row_stride + (column0 + n) * p.b_column_stride);
  }

  // Starts to copy the next tile. Columns past B's end keep whatever is there: their sums never reach C.
  DEVICE void stage(u32 tile, u32 buffer) {
    if (B_ACCESS == Access::by_element || tile == p.depth / TILE) return copy_elements(tile * TILE, buffer);
    const i64 line_stride = B_BY_ROW ? p.b_row_stride : p.b_column_stride;
    UNROLL for (u32 i = 0; i < COPIES; i++) {
      // Going on by four lines, or by a multiple of eight, moves a piece by those lines, and flips one bit of its permutation.
      const u32 lines = i * LINES_AT_ONCE, place = B_BY_ROW ? to + 16 * (lines & ~7u) : to + 128 * lines;
      if (i < copies) cp_async((place ^ (lines & 4) * 16) + buffer, from + lines * line_stride);
    }
    cp_async_commit_group();
    from += B_BY_ROW ? TILE * p.b_row_stride : TILE;
  }
};
