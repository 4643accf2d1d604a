// ---- A warp's cp_async pipeline in shared memory. Stage s holds, for a fragment f:
//
//   | the 16 rows of B that f names | the values of f | the column indices of fragment f + STAGES |
//
// The indices thus run as far ahead of their rows of B as those rows do of their products.

constexpr int CHUNKS = PANEL / 8;  // pieces of 16 bytes in a row of B
constexpr int B_BYTES = 16 * CHUNKS * 16, A_BYTES = HEIGHT * 32, COLUMN_BYTES = 64, STAGE_BYTES = B_BYTES + A_BYTES + 128;
constexpr int COPY_ROWS = 32 / CHUNKS, COPIES = (16 + COPY_ROWS - 1) / COPY_ROWS;  // a warp copies so many rows at once

// Returns a chunk's swizzled offset among 16 rows. The same chunk of eight rows, which ldmatrix reads at once, lies in
// different banks.
DEVICE u32 chunk_offset(u32 row, u32 chunk) {
  constexpr u32 SPREAD = CHUNKS < 8 ? CHUNKS : 8;
  return (row * CHUNKS + (chunk ^ row * SPREAD / 8 % SPREAD)) * 16;
}

// The rows of B that a lane copies for one fragment.
using RowIndices = Vector<u32, COPIES>;

struct Pipeline {
  const Params& p;
  const u32 lane = threadIdx.x % 32, base;
  u32 stage = base;   // This stage is multiplied next.
  int unfetched;
  const u8* values;   // These belong to the next fragment to fetch,
  const u8* columns;  // and these to the fragment STAGES after it.
  const u8* b;        // This lane's chunk of B's first row.
  u32 b_columns;      // The columns from that chunk to B's edge.
  const u32 to_gather = keep_in_register(chunk_offset(lane / CHUNKS, lane % CHUNKS)), to_read = keep_in_register(chunk_offset(lane % 16, lane / 16 % CHUNKS));

  DEVICE Pipeline(const Params& p, const Task& task, u32 warp) : p(p), base(warp_memory(warp)), unfetched(task.last - task.first) {
    values = p.values + lane * 16 + u64(task.first) * A_BYTES;
    columns = p.columns + lane * 16 + u64(task.first + STAGES) * COLUMN_BYTES;
    // Lanes past B's last column read its first, and their sums are dropped.
    const u32 own = blockIdx.x * PANEL + lane % CHUNKS * 8, column = own < p.width ? own : 0;
    b = keep_in_register(reinterpret_cast<const u8*>(p.call.b + column * (B_VECTORS ? 1 : p.b_column_stride)));
    b_columns = p.width - column;
  }

  // Fills all stages. Lane k holds the k-th column index of each of the first fragments.
  DEVICE void fill(const u32 (&heads)[STAGES]) {
    UNROLL for (int s = 0; s < STAGES; s++) {
      RowIndices indices;
      UNROLL for (int i = 0; i < COPIES; i++) indices[i] = shfl(heads[s], COPY_ROWS * i + lane / CHUNKS);
      fetch(base + s * STAGE_BYTES, indices);
    }
  }

  // Multiplies the oldest stage. From then until `advance`, its first B_BYTES are free for other uses.
  DEVICE void multiply(Tile& sums) const {
    cp_async_wait_group<STAGES - 1>();
    sync_warp();
    Vector<u32, 4> a[HEIGHT / 16];
    UNROLL for (int m = 0; m < HEIGHT / 16; m++) a[m] = shared_at<Vector<u32, 4>>(stage + B_BYTES + 512 * m + 16 * lane);
    UNROLL for (int n = 0; n < CHUNKS; n += 2) {
      u32 rows[4];
      ldmatrix_x4_trans(rows, add_swizzled(stage + to_read, chunk_offset(0, n)));
      UNROLL for (int m = 0; m < HEIGHT / 16; m++) {
        mma(Element{}, sums.at[m][n], a[m].at, rows[0], rows[1]);
        if constexpr (CHUNKS > 1) mma(Element{}, sums.at[m][n + 1], a[m].at, rows[2], rows[3]);
      }
    }
  }

  DEVICE void advance() {
    RowIndices indices;
    UNROLL for (int i = 0; i < COPIES; i++) indices[i] = shared_at<u32>(stage + B_BYTES + A_BYTES + 4 * (COPY_ROWS * i + lane / CHUNKS % 16));
    sync_warp();
    fetch(stage, indices);
    stage = stage == base + (STAGES - 1) * STAGE_BYTES ? base : stage + STAGE_BYTES;
  }

 private:
  DEVICE void fetch(u32 to, const RowIndices& indices) {
    if (unfetched > 0) {
      UNROLL for (int i = 0; i < COPIES; i++) {
        if (CHUNKS > 1 || lane < 16) gather(add_swizzled(to + to_gather, chunk_offset(COPY_ROWS * i, 0)), indices[i]);
      }
      UNROLL for (int m = 0; m < HEIGHT / 16; m++) cp_async(to + B_BYTES + 512 * m + 16 * lane, values + 512 * m);
      if (unfetched > STAGES && lane < COLUMN_BYTES / 16) cp_async(to + B_BYTES + A_BYTES + 16 * lane, columns);
    }
    cp_async_commit_group();
    unfetched--, values += A_BYTES, columns += COLUMN_BYTES;
  }

  // Copies this lane's chunk of row k of B, or zeros for padding. It goes through L1, because other strips often need
  // the same rows, and would queue at one slice of L2.
  DEVICE void gather(u32 to, u32 k) const {
    const u8* from = b + u64(k) * p.b_pitch;
    if constexpr (B_VECTORS) cp_async_ca(to, from, k != NONE);
    else {
      Vector<u16, 8> items = {};
      UNROLL for (u32 i = 0; i < 8; i++) {
        if (k != NONE && i < b_columns) items[i] = ldg(reinterpret_cast<const u16*>(from) + i * p.b_column_stride);
      }
      shared_at<Vector<u16, 8>>(to) = items;
    }
  }
};
