{% include "not_finite.cuh" %}

// An Inf or NaN in B shows in every row of its column, so it is enough to test the first rows. A product tests two sums
// at once. If it overflows, the slow path still gives the right result.
DEVICE bool any_not_finite(const Tile& sums) {
  float total = 0;
  UNROLL for (int n = 0; n < CHUNKS; n++) total = fmaf(sums.at[0][n][0], sums.at[0][n][1], total);
  return __builtin_expect(ballot(is_not_finite(total)), false);
}

// One thread multiplies a row of a strip by a column of B. This is slow, and rare.
DEVICE float recompute_element(const Params& p, u32 strip, u32 row, u32 column) {
  float sum = 0;
  NO_UNROLL for (u64 i = strip ? u64(p.ends[strip - 1]) * 16 : 0; i < u64(p.ends[strip]) * 16 && sum == sum; i++) {  // NaN is final
    const u32 k = i % 16, lane = row % 8 * 4 + k % 8 / 2;
    const u64 slot = (i / 16 * (HEIGHT / 16) + row / 16) * 256 + lane * 8 + k / 8 * 4 + row / 8 % 2 * 2 + k % 2;
    if (!(p.present[slot / 8] << slot % 8 & 0x80)) continue;
    const u8* const b = reinterpret_cast<const u8*>(p.call.b + column * p.b_column_stride) + u64(reinterpret_cast<const u32*>(p.columns)[i]) * p.b_pitch;
    sum = fmaf(widen(reinterpret_cast<const Element*>(p.values)[slot]), widen(*reinterpret_cast<const Element*>(b)), sum);
  }
  return sum;
}

// ---- The epilogue. The sums pass through shared memory, so that a warp writes whole rows at once.

// Most calls write aligned rows of C with no bias and no beta, and their path is much shorter.
DEVICE bool is_plain(const Params& p) { return C_VECTORS && !p.to_scratch && !p.call.bias && p.call.beta == 0; }

template <int N> DEVICE Vector<Element, N> scale_and_round(const Params& p, const float* sums) {
  Vector<Element, N> result;
  UNROLL for (int i = 0; i < N; i++) narrow(result[i], sums[i] * p.call.alpha);
  return result;
}

// Writes a whole strip from one warp, on the short path. Sixteen rounded rows at a time overwrite a stage's rows of B.
DEVICE void write_plain_strip(const Params& p, const Strip& strip, const Tile& sums, u32 buffer) {
  const u32 lane = threadIdx.x % 32, row = lane / CHUNKS % 16, column = blockIdx.x * PANEL + lane % CHUNKS * 8;
  const u32 to = buffer + chunk_offset(lane / 4, 0) + lane % 4 * 4, from = buffer + chunk_offset(row, lane % CHUNKS);
  u8* c = reinterpret_cast<u8*>(p.call.c + column);
  const bool writes = column < p.width && (CHUNKS > 1 || lane < 16);
  UNROLL for (int m = 0; m < HEIGHT / 16; m++) {
    sync_warp();
    UNROLL for (int n = 0; n < CHUNKS; n++) {
      UNROLL for (int half = 0; half < 2; half++) shared_at<Vector<Element, 2>>(add_swizzled(to, chunk_offset(8 * half, n))) = scale_and_round<2>(p, sums.at[m][n] + 2 * half);
    }
    sync_warp();
    uint4 chunks[COPIES];
    u32 rows[COPIES];
    UNROLL for (int item = 0; item < COPIES; item++) {
      chunks[item] = shared_at<uint4>(add_swizzled(from, chunk_offset(COPY_ROWS * item, 0)));
      rows[item] = strip.row(16 * m + COPY_ROWS * item + row);
    }
    UNROLL for (int item = 0; item < COPIES; item++) {
      if (writes && rows[item] != NONE) *reinterpret_cast<uint4*>(c + u64(rows[item]) * p.c_pitch) = chunks[item];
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
DEVICE void store_slice(u32 buffer, const Tile& sums, int slice) {
  const u32 lane = threadIdx.x % 32, to = quad_offset(lane / 4 * ROW_QUADS) + lane % 4 * 8;
  UNROLL for (int n = 0; n < CHUNKS; n++) {
    const float* pair = sums.at[slice / 2][n] + slice % 2 * 2;
    shared_at<float2>(buffer + add_swizzled(to, 32 * n)) = {pair[0], pair[1]};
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
  if (p.to_scratch) {
    float* to = reinterpret_cast<float*>(p.call.scratch) + place * p.width + column;
    if constexpr (C_VECTORS) *reinterpret_cast<Quad*>(to) = sums;
    else UNROLL for (u32 i = 0; i < 4; i++) if (column + i < p.width) to[i] = sums[i];
  } else if (const u32 row = ldg(p.rows + place); row != NONE) {
    if constexpr (C_VECTORS) {
      auto& c = *reinterpret_cast<Vector<Element, 4>*>(quad_of_c(p, row));
      Vector<Element, 4> result;
      UNROLL for (int i = 0; i < 4; i++) result[i] = epilogue(p.call, sums[i], row, c[i]);
      c = result;
    } else {
      Element* c = quad_of_c(p, row);
      UNROLL for (u32 i = 0; i < 4; i++, c += p.c_column_stride) if (column + i < p.width) *c = epilogue(p.call, sums[i], row, *c);
    }
  }
}

// Recomputes a strip whose sums are not all finite from its entries. The threads take its quads in turn.
DEVICE void recompute_strip(const Params& p, u32 strip, u32 thread, u32 threads) {
  NO_UNROLL for (u32 quad = thread; quad < TILE_QUADS; quad += threads) {
    Quad sums = {};
    NO_UNROLL for (u32 column = quad_column(); column < quad_column() + 4; column++)
      sums = {sums[1], sums[2], sums[3], column < p.width ? recompute_element(p, strip, quad / ROW_QUADS, column) : 0};
    write_quad(p, strip, quad, sums);
  }
}

// Writes a whole strip from one warp, on the general path. `buffer` has room for one slice.
DEVICE void write_strip(const Params& p, u32 strip, const Tile& sums, u32 buffer) {
  NO_UNROLL for (int slice = 0; slice < HEIGHT / 8; slice++) {
    sync_warp();
    UNROLL for (int s = 0; s < HEIGHT / 8; s++) if (s == slice) store_slice(buffer, sums, s);  // registers need constant indices
    sync_warp();
    NO_UNROLL for (u32 quad = threadIdx.x % 32; quad < SLICE_QUADS; quad += 32) write_quad(p, strip, slice * SLICE_QUADS + quad, shared_at<Quad>(buffer + quad_offset(quad)));
  }
}

// Reduces a strip that a block's warps share. If other blocks have pieces of it, the last to finish adds them all. Both
// sums have a fixed order, so results repeat bit for bit.
DEVICE void reduce_strip(const Params& p, const Task& task, const Strip& strip, u32 block, u32 warp, const Tile& sums) {
  constexpr int ITEMS = (TILE_QUADS + THREADS - 1) / THREADS;
  const u32 thread = threadIdx.x % (TILE_QUADS < THREADS ? TILE_QUADS : THREADS);
  const bool active = TILE_QUADS >= THREADS || thread == threadIdx.x;
  UNROLL for (int slice = 0; slice < HEIGHT / 8; slice++) store_slice(warp_memory(warp) + slice * SLICE_QUADS * 16, sums, slice);
  sync_threads();
  Quad totals[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; item++) {
    const u32 from = warp_memory(0) + add_swizzled(quad_offset(thread), quad_offset(THREADS * item));
    totals[item] = shared_at<Quad>(from);
    UNROLL for (int other = 1; other < WARPS; other++) totals[item] += shared_at<Quad>(from + other * WARP_BYTES);
  }

  if (task.pieces > 1) {
    const u64 first = u64(block - task.piece) * gridDim.x + u64(blockIdx.x) * task.pieces;
    Quad* pieces = reinterpret_cast<Quad*>(p.call.scratch + p.pieces) + first * TILE_QUADS + thread;
    UNROLL for (int item = 0; item < ITEMS; item++) if (active) pieces[task.piece * TILE_QUADS + THREADS * item] = totals[item];
    sync_threads();
    if (!sync_threads_or(threadIdx.x == 0 && arrive_last(p.call.counters + first, task.pieces))) return;

    // The registers that held the tile now hold several pieces on their way from L2.
    constexpr int IN_FLIGHT = ITEMS < 16 ? 16 / ITEMS / (TILE_QUADS < 512 ? 2 : 1) : 1;
    UNROLL for (int item = 0; item < ITEMS; item++) totals[item] = {};
    NO_UNROLL for (int left = task.pieces; left > 0; left -= IN_FLIGHT, pieces += IN_FLIGHT * TILE_QUADS) {
      Quad loaded[IN_FLIGHT][ITEMS] = {};
      UNROLL for (int i = 0; i < IN_FLIGHT * ITEMS; i++) {
        if (i / ITEMS < left) loaded[i / ITEMS][i % ITEMS] = ldcg(pieces + i / ITEMS * TILE_QUADS + i % ITEMS * THREADS);
      }
      UNROLL for (int i = 0; i < IN_FLIGHT * ITEMS; i++) totals[i % ITEMS] += loaded[i / ITEMS][i % ITEMS];
    }
  }
  u32 rows[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; item++) rows[item] = strip.row((THREADS * item + thread) / ROW_QUADS);
  if (!active || quad_column() >= p.width) return;
  if (is_not_finite((totals[0][0] + totals[0][1]) + (totals[0][2] + totals[0][3]))) return recompute_strip(p, strip.index, thread, THREADS);
  if (is_plain(p)) {
    UNROLL for (int item = 0; item < ITEMS; item++) {
      if (rows[item] != NONE) *reinterpret_cast<Vector<Element, 4>*>(quad_of_c(p, rows[item])) = scale_and_round<4>(p, totals[item].at);
    }
  } else {
    UNROLL for (int item = 0; item < ITEMS; item++) write_quad(p, strip.index, THREADS * item + thread, totals[item]);
  }
}
