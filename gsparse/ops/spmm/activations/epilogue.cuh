// ---- The reduction and the epilogue. Warps, and then blocks, are added in a fixed order, so results repeat bit for
// bit.

// A warp stores its sums over its pipeline's stages, column by column. A quad is four neighbouring rows of them.
using Quad = Vector<float, 4>;
constexpr u32 SUMS_PITCH = ROWS + 4, QUADS = PANEL * ROWS / 4;
static_assert(PANEL * SUMS_PITCH * sizeof(float) <= PIPELINE_BYTES);

DEVICE void operator+=(Quad& a, const Quad& b) { UNROLL for (int j = 0; j < 4; j++) a[j] += b[j]; }

DEVICE float* sums_of(u32 warp) { return reinterpret_cast<float*>(shared_memory() + warp * PIPELINE_BYTES); }
DEVICE Quad& quad_of(u32 warp, u32 quad) { return reinterpret_cast<Quad*>(sums_of(warp))[quad + quad / (ROWS / 4)]; }

DEVICE void store_to_shared(const Sums& sums) {
  UNROLL for (int m = 0; m < ROWS / 16; m++) UNROLL for (int n = 0; n < N_TILES; n++) UNROLL for (int i = 0; i < 4; i++) {
    const u32 row = 16 * m + 8 * (i / 2) + threadIdx.x % 32 / 4, column = 8 * n + threadIdx.x % 4 * 2 + i % 2;
    if (column < PANEL) sums_of(threadIdx.x / 32)[column * SUMS_PITCH + row] = sums[m][n][i];
  }
}

DEVICE Quad reduce_warps(u32 quad) {
  Quad total = quad_of(0, quad);
  UNROLL for (int warp = 1; warp < WARPS; warp++) total += quad_of(warp, quad);
  return total;
}

DEVICE void write(const Params& p, const Quad& total, u32 quad, u32 row, u32 column) {
  row += quad % (ROWS / 4) * 4, column += quad / (ROWS / 4);
  Element* const c = p.call.c + row * p.c_row_stride + column * p.c_column_stride;
  if (is_not_finite((total[0] + total[1]) + (total[2] + total[3]))) {
    NO_UNROLL for (u32 j = 0; j < 4 && row + j < p.rows && column < p.columns; j++)
      c[j * p.c_row_stride] = epilogue(p.call, recompute_element(p, row + j, column), row + j, c[j * p.c_row_stride]);
    return;
  }
  UNROLL for (int j = 0; j < 4; j++)
    if (row + j < p.rows && column < p.columns) c[j * p.c_row_stride] = epilogue(p.call, total[j], row + j, c[j * p.c_row_stride]);
}

// Publishes a partial sum. The buffer holds zeros until it arrives, and a zero is sent as -0, so the reader can poll
// the sum itself, with no flag and no fence.
DEVICE void send(Quad* buffer, Quad sum) {
  UNROLL for (int j = 0; j < 4; j++) if (!__float_as_uint(sum[j])) sum[j] = -0.0f;
  st_relaxed(buffer, sum);
}

// Waits for the other blocks' partial sums, adds all sums in order of rank, and zeroes the buffers again.
DEVICE Quad receive(Quad* partials, const Quad& own, u32 part, u32 parts) {
  constexpr int AT_ONCE = 8;
  Quad total = {};
  NO_UNROLL for (u32 first = 0; first < parts; first += AT_ONCE, partials += AT_ONCE * QUADS) {
    auto awaited = [&](int i) { return first + i < parts && first + i != part; };
    Quad received[AT_ONCE] = {};
    for (u32 min_bits = 0, polls = 0; !min_bits; count_poll(polls)) {
      UNROLL for (int i = 0; i < AT_ONCE; i++) if (awaited(i)) received[i] = ld_relaxed(partials + i * QUADS);
      min_bits = ~0u;
      UNROLL for (int i = 0; i < AT_ONCE; i++) if (awaited(i)) UNROLL for (int j = 0; j < 4; j++) min_bits = min(min_bits, __float_as_uint(received[i][j]));
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      if (first + i == part) received[i] = own;
      total += received[i];
      if (awaited(i)) partials[i * QUADS] = {};
    }
  }
  return total;
}

// Of the blocks that share a tile of C, the last to reach the semaphore reduces. It waits only for blocks that are past
// this point, so it cannot deadlock.
DEVICE void reduce_and_write(const Params& p, u32 tile, u32 part, u32 row, u32 column) {
  const bool last = sync_threads_or(threadIdx.x == 0 && (p.split == 1 || atom_inc_relaxed(p.call.counters + tile, p.split) == p.split - 1));
  // The partial sums follow the semaphores.
  Quad* const partials = reinterpret_cast<Quad*>(p.call.counters) + (gridDim.x + 3) / 4 + u64(tile) * p.split * QUADS;
  NO_UNROLL for (u32 quad = threadIdx.x; quad < QUADS; quad += THREADS) {
    const Quad sum = reduce_warps(quad);
    if (last) write(p, p.split == 1 ? sum : receive(partials + quad, sum, part, p.split), quad, row, column);
    else send(partials + u64(part) * QUADS + quad, sum);
  }
}
