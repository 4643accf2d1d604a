// ---- A warp's ring in shared memory. Each stage holds a fragment's 16 rows of B, and then its values.

constexpr int CHUNKS = PANEL / 8;  // pieces of 16 bytes in a row of B
constexpr int B_BYTES = 16 * CHUNKS * 16, A_BYTES = HEIGHT * 32, STAGE_BYTES = B_BYTES + A_BYTES;
constexpr int COPY_ROWS = 32 / CHUNKS;  // that a warp copies at once

// Of 16 rows of 16-bit items. The same chunk of eight rows, which ldmatrix reads at once, lies in different banks.
DEVICE u32 chunk_offset(u32 row, u32 chunk) {
  constexpr u32 SPREAD = CHUNKS < 8 ? CHUNKS : 8;
  return (row * CHUNKS + (chunk ^ row * SPREAD / 8 % SPREAD)) * 16;
}

struct Ring {
  const Params& p;
  const u32 lane = threadIdx.x % 32, base;
  u32 stage = base;    // the address of the one to multiply
  int unfetched;
  const u32* columns;  // of the next fragment to fetch
  const u8* values;
  u32 next_column;     // loaded a step before its fragment is fetched
  const u8* b;         // this lane's chunk of B's first row
  u32 b_columns;       // from that chunk to B's edge
  const u32 to_gather = pinned(chunk_offset(lane / CHUNKS, lane % CHUNKS)), to_read = pinned(chunk_offset(lane % 16, lane / 16 % CHUNKS));

  DEVICE Ring(const Params& p, const Task& task, u32 warp) : p(p), base(warp_memory(warp)), unfetched(task.last - task.first) {
    columns = p.columns + lane % 16 + u64(task.first) * 16;
    values = p.values + lane * 16 + u64(task.first) * A_BYTES;
    // Lanes past B's last column read its first, and their sums are dropped.
    const u32 own = blockIdx.x * PANEL + lane % CHUNKS * 8, column = own < p.width ? own : 0;
    b = pinned(reinterpret_cast<const u8*>(p.call.b + column * (B_VECTORS ? 1 : p.b_column_stride)));
    b_columns = p.width - column;
  }

  DEVICE void fill() {
    u32 first_columns[STAGES];
    UNROLL for (int s = 0; s < STAGES; s++) first_columns[s] = columns[16 * s];
    next_column = columns[16 * STAGES];
    sync_warp();  // keeps those loads together, so that their latencies overlap
    UNROLL for (int s = 0; s < STAGES; s++) fetch(base + s * STAGE_BYTES, first_columns[s]);
  }

  // After this and until `advance`, the stage's first B_BYTES are free for other uses.
  DEVICE void multiply(Tile& sums) const {
    wait_for_copies<STAGES - 1>();
    sync_warp();
    Vector<u32, 4> a[HEIGHT / 16];
    UNROLL for (int m = 0; m < HEIGHT / 16; m++) a[m] = shared_at<Vector<u32, 4>>(stage + B_BYTES + 512 * m + 16 * lane);
    UNROLL for (int n = 0; n < CHUNKS; n += 2) {
      u32 rows[4];
      load_matrices_transposed(rows, moved(stage + to_read, chunk_offset(0, n)));
      UNROLL for (int m = 0; m < HEIGHT / 16; m++) {
        mma(Element{}, sums.at[m][n], a[m].at, rows[0], rows[1]);
        if constexpr (CHUNKS > 1) mma(Element{}, sums.at[m][n + 1], a[m].at, rows[2], rows[3]);
      }
    }
  }

  DEVICE void advance() {
    sync_warp();
    fetch(stage, next_column);
    if (unfetched > 0) next_column = *columns;
    stage = stage == base + (STAGES - 1) * STAGE_BYTES ? base : stage + STAGE_BYTES;
  }

 private:
  // Lane k holds the fragment's k-th column. Padding reads nothing from B.
  DEVICE void fetch(u32 to, u32 column) {
    if (unfetched > 0) {
      UNROLL for (int m = 0; m < HEIGHT / 16; m++) copy_async(to + B_BYTES + 512 * m + 16 * lane, values + 512 * m);
      UNROLL for (int row = 0; row < 16; row += COPY_ROWS) {
        const u32 k = shuffle(column, row + lane / CHUNKS);
        if (CHUNKS > 1 || lane < 16) gather(moved(to + to_gather, chunk_offset(row, 0)), b + u64(k) * p.b_pitch, k != NONE);
      }
    }
    commit_copies();
    unfetched--, columns += 16, values += A_BYTES;
  }

  DEVICE void gather(u32 to, const u8* from, bool wanted) const {
    if constexpr (B_VECTORS && CACHED) copy_async_cached(to, from, wanted);
    else if constexpr (B_VECTORS) copy_async(to, from, wanted ? 16 : 0);
    else {
      Vector<u16, 8> items = {};
      UNROLL for (u32 i = 0; i < 8; i++) {
        if (wanted && i < b_columns) items[i] = load_constant(reinterpret_cast<const u16*>(from) + i * p.b_column_stride);
      }
      shared_at<Vector<u16, 8>>(to) = items;
    }
  }
};
