// ---- From the warps' sums to C. Warps, and then blocks, are added in a fixed order, so results repeat bit for bit.

// In shared memory a warp's sums lie as they will in C, in padded lines, and are handled four neighbours at a time.
constexpr u32 LINE = C_BY_COLUMN ? TILE : PANEL, LINES = TILE * PANEL / LINE, PITCH = LINE + 4;
constexpr u32 WARP_QUADS = TILE * PANEL / 4, QUADS = ROW_WARPS * WARP_QUADS;
using Quad = Vector<float, 4>;

DEVICE void operator+=(Quad& a, const Quad& b) { UNROLL for (int j = 0; j < 4; j++) a[j] += b[j]; }

// Writes quads that lie `line_step` lines apart, and computes each NaN again. Its loops are rolled, to spare registers.
DEVICE void recompute_and_write(const Params& p, const Quad* sums, u32 quads, u32 line_step, u32 first_row, u32 first_column) {
  NO_UNROLL for (u32 i = 0; i < 4 * quads; i++) {
    const u32 line = i / 4 * line_step, row = first_row + (C_BY_COLUMN ? i % 4 : line), column = first_column + (C_BY_COLUMN ? line : i % 4);
    if (row >= p.rows || column >= p.columns) continue;
    const float sum = sums[line * PITCH / 4][i % 4];
    Element& c = p.call.c[row * p.c_row_stride + column * p.c_column_stride];
    c = finished(p.call, sum == sum ? sum : sum_of_entries(p, row, column), row, c);
  }
}

// A thread's quads in SIZE lines of one strip, handled side by side: there are too few warps to hide a wait for each.
class Batch {
 public:
  static constexpr u32 SIZE = ROW_WARPS == 1 ? (N_TILES + 1) / 2 : N_TILES, QUADS_OF_WARP = 32 * SIZE;

 private:
  static constexpr u32 LINE_STEP = 128 / LINE;
  const Params& p;
  const u32 first;
  Quad* sums;
  u32 row, column;
  Quad totals[SIZE] = {};

  DEVICE Quad* sums_of(int i) const { return sums + i * LINE_STEP * PITCH / 4; }

  // Calls `act` for the first `count` elements of each quad, if they lie within C.
  template <class Act> DEVICE void for_each_element(int count, Act act) const {
    const i64 line_stride = C_BY_COLUMN ? p.c_column_stride : p.c_row_stride;
    const i64 stride = WHOLE_QUADS ? 1 : C_BY_COLUMN ? p.c_row_stride : p.c_column_stride;
    Element* const c = p.call.c + (C_BY_COLUMN ? column * line_stride + row * stride : row * line_stride + column * stride);
    const u32 lines = C_BY_COLUMN ? p.columns - column : p.rows - row, length = C_BY_COLUMN ? p.rows - row : p.columns - column;
    UNROLL for (int i = 0; i < SIZE; i++) UNROLL for (int j = 0; j < count; j++)
      if (i * LINE_STEP < lines && (WHOLE_QUADS || j < length)) act(i, j, c[i * LINE_STEP * line_stride + j * stride]);
  }

 public:
  DEVICE Batch(const Params& p, u32 first, u32 strips, u32 panel) : p(p), first(first) {
    const u32 line = first / (LINE / 4), along = first % (LINE / 4) * 4, in_block = C_BY_COLUMN ? line / LINES * TILE + along : line;
    sums = reinterpret_cast<Quad*>(shared_memory()) + (line * PITCH + along) / 4;
    row = shared_at<u32>(strips + in_block / 16 * 4) + in_block % 16;
    column = panel * PANEL + (C_BY_COLUMN ? line % LINES : along);
  }

  DEVICE bool within_c() const { return row < p.rows && column < p.columns; }

  template <class Load> DEVICE void add(u32 parts, Load load) {
#pragma unroll(SIZE > 2 ? 1 : 4)
    for (u32 part = 0; part < parts; part++) UNROLL for (int i = 0; i < SIZE; i++) totals[i] += load(sums_of(i), part);
  }

  DEVICE void add_warps() { add(p.k_warps, [](Quad* sums, u32 k_warp) { return Quad(sums[k_warp * ROW_WARPS * LINES * PITCH / 4]); }); }
  DEVICE void keep() const { UNROLL for (int i = 0; i < SIZE; i++) *sums_of(i) = totals[i]; }

  // A mailbox holds zeros until sums arrive, so a zero travels as -0. Its reader needs no flag and no fence.
  DEVICE void send(Quad* mailbox) {
    UNROLL for (int i = 0; i < SIZE; i++) {
      UNROLL for (int j = 0; j < 4; j++) if (!__float_as_uint(totals[i][j])) totals[i][j] = -0.0f;
      st_relaxed(mailbox + first + 32 * i, totals[i]);
    }
  }

  // Waits for the sums of the other blocks, adds them with its own in their turn, and empties their mailboxes.
  DEVICE void receive(Quad* mailboxes, u32 blocks, u32 rank) {
    constexpr int DEEP = SIZE > 2 ? 2 : 4;
    Quad own[SIZE];
    UNROLL for (int i = 0; i < SIZE; i++) own[i] = totals[i], totals[i] = {};
    NO_UNROLL for (u32 done = 0; done < blocks; done += DEEP) {
      auto for_each_letter = [&](int d, auto act) {
        const u32 other = done + d + (done + d >= rank);
        if (other < blocks) UNROLL for (int i = 0; i < SIZE; i++) act(i, mailboxes + u64(other) * p.panels * QUADS + first + 32 * i);
      };
      Quad letters[DEEP][SIZE] = {};
      for (u32 least = 0, polls = 0; !least; count_poll(polls)) {
        UNROLL for (int d = 0; d < DEEP; d++) for_each_letter(d, [&](int i, Quad* at) { letters[d][i] = ld_relaxed(at); });
        least = ~0u;
        UNROLL for (int d = 0; d < DEEP; d++) for_each_letter(d, [&](int i, Quad*) {
          UNROLL for (int j = 0; j < 4; j++) least = min(least, __float_as_uint(letters[d][i][j]));
        });
      }
      UNROLL for (int d = 0; d < DEEP; d++) {
        if (done + d == rank) UNROLL for (int i = 0; i < SIZE; i++) totals[i] += own[i];
        for_each_letter(d, [&](int i, Quad* at) { totals[i] += letters[d][i], *at = {}; });
      }
    }
  }

  // As `finished` would, but with each question asked once.
  DEVICE void write() {
    float total = 0;
    for_each_element(4, [&](int i, int j, Element&) { total += totals[i][j]; });
    if (LIKE_CSR && is_not_finite(total)) return keep(), recompute_and_write(p, sums, SIZE, LINE_STEP, row, column);
    UNROLL for (int i = 0; i < SIZE; i++) UNROLL for (int j = 0; j < 4; j++) totals[i][j] *= p.call.alpha;
    if (p.call.bias) for_each_element(4, [&](int i, int j, Element&) { totals[i][j] += widen(p.call.bias[row + (C_BY_COLUMN ? j : i * LINE_STEP)]); });
    if (p.call.beta != 0) for_each_element(4, [&](int i, int j, Element& c) { totals[i][j] += p.call.beta * widen(c); });
    constexpr int WIDTH = WHOLE_QUADS ? 4 : 1;
    for_each_element(4 / WIDTH, [&](int i, int j, Element& c) {
      Vector<Element, WIDTH> result;
      UNROLL for (int k = 0; k < WIDTH; k++) narrow(result[k], totals[i][j + k]);
      reinterpret_cast<Vector<Element, WIDTH>&>(c) = result;
    });
  }
};

// The blocks that share a row block, and this one's rank among them.
struct Sharers {
  u32 first, count, rank;

  // The shuffles keep this work at a segment's start, while the first tile is on its way.
  DEVICE Sharers(const Params& p, u32 block, u32 row_block)
      : first(held(p.block_of(row_block * p.steps))), count(held(p.block_of(row_block * p.steps + p.steps - 1) + 1 - first)), rank(block - first) {}
};

// `strips` holds the first rows of the row warps' strips, once this thread's copies have landed.
DEVICE void reduce_and_write(const Params& p, const Sums& sums, u32 strips, Sharers sharers, u32 row_block, u32 panel) {
  const u32 thread = held(threadIdx.x), lane = thread % 32;  // or its addresses would be worked out early, and spill
  const u32 batches = min(p.row_tiles - row_block * ROW_WARPS, u32(ROW_WARPS)) * (WARP_QUADS / Batch::QUADS_OF_WARP);
  auto for_each_batch = [&](auto act, u32 part = 0, u32 parts = 1) {
    NO_UNROLL for (u32 i = thread / 32 * parts + part; i < batches; i += blockDim.x / 32 * parts)
      if (Batch batch(p, i * Batch::QUADS_OF_WARP + lane, strips, panel); batch.within_c()) act(batch);
  };
#if !CLUSTER
  // Of the blocks that share these rows, the last to get here adds up. It waits only for blocks that are past this point.
  const u32 earlier = thread == 0 && sharers.count > 1 ? atom_inc_relaxed(p.call.counters + sharers.first * p.panels + panel, sharers.count) : 0;
#endif

  float* const gathered = reinterpret_cast<float*>(shared_memory());
  cp_async_wait_group<0>();
  __syncthreads();
  UNROLL for (int m = 0; m < 4; m++) UNROLL for (int n = 0; n < N_TILES; n++) UNROLL for (int i = 0; i < 4; i++) {
    const u32 row = SUM_ROWS * m + LOWER_ROWS * (i / 2) + lane / 4, column = 8 * n + 2 * (lane % 4) + i % 2;
    gathered[thread / 32 * LINES * PITCH + (C_BY_COLUMN ? column * PITCH + row : row * PITCH + column)] = sums[m][n][i];
  }

#if CLUSTER
  if (p.k_warps > 1) __syncthreads(), for_each_batch([](Batch& batch) { batch.add_warps(), batch.keep(); });
  cluster_sync();
  for_each_batch([&](Batch& batch) {
    batch.add(sharers.count, [](Quad* sums, u32 rank) { return ld_shared_cluster(shared_address(sums), rank); });
    batch.write();
  }, sharers.rank, sharers.count);
  cluster_sync_relaxed();
#else
  const bool last = __syncthreads_or(earlier == sharers.count - 1);
  // The mailboxes follow the tickets. A block has one for each of its row blocks.
  Quad* const mailboxes = reinterpret_cast<Quad*>(p.call.counters) + (gridDim.x + 3) / 4 + (u64(sharers.first + row_block) * p.panels + panel) * QUADS;
  for_each_batch([&](Batch& batch) {
    batch.add_warps();
    if (!last) return batch.send(mailboxes + u64(sharers.rank) * p.panels * QUADS);
    if (sharers.count > 1) batch.receive(mailboxes, sharers.count, sharers.rank);
    batch.write();
  });
#endif
}
