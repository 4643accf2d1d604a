// ---- Where the sums go. They pass through shared memory, so that a warp writes whole rows at once.

// Most calls write aligned rows of C with no bias and no beta, and their path is much shorter.
DEVICE bool is_plain(const Params& p) { return C_VECTORS && !p.handed_on && !p.call.bias && p.call.beta == 0; }

template <int N> DEVICE Vector<Element, N> scaled(const Params& p, const float* sums) {
  Vector<Element, N> result;
  UNROLL for (int i = 0; i < N; i++) narrow(result[i], sums[i] * p.call.alpha);
  return result;
}

// For a warp that has a whole strip's sums. Sixteen rounded rows at a time take the place of 16 rows of B.
DEVICE void write_plain_strip(const Params& p, const Strip& strip, const Tile& sums, u32 room) {
  const u32 lane = threadIdx.x % 32, row = lane / CHUNKS % 16, column = blockIdx.x * PANEL + lane % CHUNKS * 8;
  const u32 to = room + chunk_offset(lane / 4, 0) + lane % 4 * 4, from = room + chunk_offset(row, lane % CHUNKS);
  u8* c = reinterpret_cast<u8*>(p.call.c + column);
  const bool writes = column < p.width && (CHUNKS > 1 || lane < 16);
  UNROLL for (int m = 0; m < HEIGHT / 16; m++) {
    __syncwarp();
    UNROLL for (int n = 0; n < CHUNKS; n++) {
      UNROLL for (int half = 0; half < 2; half++) shared_at<Vector<Element, 2>>(moved(to, chunk_offset(8 * half, n))) = scaled<2>(p, sums.at[m][n] + 2 * half);
    }
    __syncwarp();
    uint4 chunks[COPIES];
    u32 rows[COPIES];
    UNROLL for (int turn = 0; turn < COPIES; turn++) {
      chunks[turn] = shared_at<uint4>(moved(from, chunk_offset(COPY_ROWS * turn, 0)));
      rows[turn] = strip.row(16 * m + COPY_ROWS * turn + row);
    }
    UNROLL for (int turn = 0; turn < COPIES; turn++) {
      if (writes && rows[turn] != NONE) *reinterpret_cast<uint4*>(c + u64(rows[turn]) * p.c_pitch) = chunks[turn];
    }
  }
}

// On all other paths the sums stay in fp32, and a thread takes a quad of them: four adjacent columns.
using Quad = Vector<float, 4>;
constexpr int ROW_QUADS = PANEL / 4, SLICE_QUADS = 8 * ROW_QUADS, TILE_QUADS = HEIGHT * ROW_QUADS, THREADS = 32 * WARPS;

DEVICE void operator+=(Quad& sums, const Quad more) { UNROLL for (int i = 0; i < 4; i++) sums[i] += more[i]; }

// The four rows that half a warp stores at once lie in different banks.
DEVICE u32 quad_offset(u32 quad) { return (quad ^ quad / ROW_QUADS % 4 * 2 % ROW_QUADS) * 16; }

// A slice is eight rows of a tile.
DEVICE void store_slice(u32 room, const Tile& sums, int slice) {
  const u32 lane = threadIdx.x % 32, to = quad_offset(lane / 4 * ROW_QUADS) + lane % 4 * 8;
  UNROLL for (int n = 0; n < CHUNKS; n++) {
    const float* pair = sums.at[slice / 2][n] + slice % 2 * 2;
    shared_at<float2>(room + moved(to, 32 * n)) = {pair[0], pair[1]};
  }
}

// All quads of one thread lie in the same columns.
DEVICE u32 quad_column() { return blockIdx.x * PANEL + threadIdx.x % ROW_QUADS * 4; }
DEVICE Element* quad_of_c(const Params& p, u32 row) {
  return reinterpret_cast<Element*>(reinterpret_cast<u8*>(p.call.c + quad_column() * (C_VECTORS ? 1 : p.c_column_stride)) + u64(row) * p.c_pitch);
}

DEVICE void write_quad(const Params& p, u32 strip, u32 quad, const Quad sums) {
  const u64 place = u64(strip) * HEIGHT + quad / ROW_QUADS;
  const u32 column = quad_column();
  if (column >= p.width) return;
  if (p.handed_on) {
    float* to = reinterpret_cast<float*>(p.call.scratch) + place * p.width + column;
    if constexpr (C_VECTORS) *reinterpret_cast<Quad*>(to) = sums;
    else UNROLL for (u32 i = 0; i < 4; i++) if (column + i < p.width) to[i] = sums[i];
  } else if (const u32 row = ldg(p.rows + place); row != NONE) {
    if constexpr (C_VECTORS) {
      auto& c = *reinterpret_cast<Vector<Element, 4>*>(quad_of_c(p, row));
      Vector<Element, 4> result;
      UNROLL for (int i = 0; i < 4; i++) result[i] = finished(p.call, sums[i], row, c[i]);
      c = result;
    } else {
      Element* c = quad_of_c(p, row);
      UNROLL for (u32 i = 0; i < 4; i++, c += p.c_column_stride) if (column + i < p.width) *c = finished(p.call, sums[i], row, *c);
    }
  }
}

// For threads whose sums are not all finite. They take a strip's quads in turn, and compute them from its entries.
DEVICE void recompute_strip(const Params& p, u32 strip, u32 thread, u32 threads) {
  NO_UNROLL for (u32 quad = thread; quad < TILE_QUADS; quad += threads) {
    Quad sums = {};
    NO_UNROLL for (u32 column = quad_column(); column < quad_column() + 4; column++)
      sums = {sums[1], sums[2], sums[3], column < p.width ? sum_of_entries(p, strip, quad / ROW_QUADS, column) : 0};
    write_quad(p, strip, quad, sums);
  }
}

// For a warp that has a whole strip's sums, and room for one slice.
DEVICE void write_strip(const Params& p, u32 strip, const Tile& sums, u32 room) {
  NO_UNROLL for (int slice = 0; slice < HEIGHT / 8; slice++) {
    __syncwarp();
    UNROLL for (int s = 0; s < HEIGHT / 8; s++) if (s == slice) store_slice(room, sums, s);  // registers need constant indices
    __syncwarp();
    NO_UNROLL for (u32 quad = threadIdx.x % 32; quad < SLICE_QUADS; quad += 32) write_quad(p, strip, slice * SLICE_QUADS + quad, shared_at<Quad>(room + quad_offset(quad)));
  }
}

// For a block whose warps share a strip. If other blocks have pieces of it, the last to finish adds them all.
// Both sums have a fixed order, so results repeat bit for bit.
DEVICE void join_strip(const Params& p, const Task& task, const Strip& strip, u32 block, u32 warp, const Tile& sums) {
  constexpr int TURNS = (TILE_QUADS + THREADS - 1) / THREADS;
  const u32 thread = threadIdx.x % (TILE_QUADS < THREADS ? TILE_QUADS : THREADS);
  const bool active = TILE_QUADS >= THREADS || thread == threadIdx.x;
  UNROLL for (int slice = 0; slice < HEIGHT / 8; slice++) store_slice(warp_memory(warp) + slice * SLICE_QUADS * 16, sums, slice);
  __syncthreads();
  Quad totals[TURNS];
  UNROLL for (int turn = 0; turn < TURNS; turn++) {
    const u32 from = warp_memory(0) + moved(quad_offset(thread), quad_offset(THREADS * turn));
    totals[turn] = shared_at<Quad>(from);
    UNROLL for (int other = 1; other < WARPS; other++) totals[turn] += shared_at<Quad>(from + other * WARP_BYTES);
  }

  if (task.pieces > 1) {
    const u64 first = u64(block - task.piece) * gridDim.x + u64(blockIdx.x) * task.pieces;
    Quad* pieces = reinterpret_cast<Quad*>(p.call.scratch + p.pieces) + first * TILE_QUADS + thread;
    UNROLL for (int turn = 0; turn < TURNS; turn++) if (active) pieces[task.piece * TILE_QUADS + THREADS * turn] = totals[turn];
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && arrive_last(p.call.counters + first, task.pieces))) return;

    // The registers that held the tile now hold several pieces on their way from L2.
    constexpr int AHEAD = TURNS < 16 ? 16 / TURNS / (TILE_QUADS < 512 ? 2 : 1) : 1;
    UNROLL for (int turn = 0; turn < TURNS; turn++) totals[turn] = {};
    NO_UNROLL for (int left = task.pieces; left > 0; left -= AHEAD, pieces += AHEAD * TILE_QUADS) {
      Quad loaded[AHEAD][TURNS] = {};
      UNROLL for (int i = 0; i < AHEAD * TURNS; i++) {
        if (i / TURNS < left) loaded[i / TURNS][i % TURNS] = ldcg(pieces + i / TURNS * TILE_QUADS + i % TURNS * THREADS);
      }
      UNROLL for (int i = 0; i < AHEAD * TURNS; i++) totals[i % TURNS] += loaded[i / TURNS][i % TURNS];
    }
  }
  u32 rows[TURNS];
  UNROLL for (int turn = 0; turn < TURNS; turn++) rows[turn] = strip.row((THREADS * turn + thread) / ROW_QUADS);
  if (!active || quad_column() >= p.width) return;
  if (is_not_finite((totals[0][0] + totals[0][1]) + (totals[0][2] + totals[0][3]))) return recompute_strip(p, strip.index, thread, THREADS);
  if (is_plain(p)) {
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      if (rows[turn] != NONE) *reinterpret_cast<Vector<Element, 4>*>(quad_of_c(p, rows[turn])) = scaled<4>(p, totals[turn].at);
    }
  } else {
    UNROLL for (int turn = 0; turn < TURNS; turn++) write_quad(p, strip.index, THREADS * turn + thread, totals[turn]);
  }
}
