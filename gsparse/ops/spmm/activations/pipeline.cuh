// ---- A warp's products. A step gathers ROWS weights from each of 16 listed columns, and multiplies them on tensor cores.

constexpr int STEP = 16, N_TILES = (PANEL + 7) / 8;
constexpr u32 COLUMN_BYTES = 2 * ROWS + 16;  // padded, so that 8 columns cover all banks
constexpr u32 STAGE_BYTES = STEP * COLUMN_BYTES, PIPELINE_BYTES = STAGES * STAGE_BYTES;
using Sums = float[ROWS / 16][N_TILES][4];  // [16 rows][8 columns][as mma leaves them]

class GatherPipeline {
  static constexpr u32 PIECES = ROWS / 8;  // neighbouring lanes copy the 16-byte pieces of one column
  const u32 lane = threadIdx.x % 32, base, column_bytes;
  const u8* from;

  DEVICE void fetch(const Selection& selection, u32 first, u32 stage) const {
    if (first < selection.count) UNROLL for (int i = 0; i < STEP * PIECES / 32; i++) {
      const u32 k = (32 * i + lane) / PIECES, to = base + stage * STAGE_BYTES + k * COLUMN_BYTES + lane % PIECES * 16;
      cp_async(to, offset_pointer(from, selection.row(first + k), column_bytes), first + k < selection.count ? 16 : 0);
    }
    cp_async_commit_group();
  }

 public:
  // Lanes past the end of a column read its last piece again. Their sums are dropped.
  DEVICE GatherPipeline(const Params& p, u32 base, u32 row, u32 first)
      : base(base), column_bytes(2 * p.pitch), from(p.a + 2 * (u64(first) * p.pitch + min(row + lane % PIECES * 8, p.pitch - 8))) {}

  // The warps take the list's steps in turn, so they get equal work wherever the activations lie.
  DEVICE void multiply(const Selection& selection, Sums& sums) const {
    constexpr u32 ROUND = WARPS * STEP;
    u32 first = threadIdx.x / 32 * STEP;
    UNROLL for (int stage = 0; stage < STAGES; stage++) fetch(selection, first + stage * ROUND, stage);
    NO_UNROLL for (u32 stage = 0; first < selection.count; first += ROUND, stage = stage + 1 == STAGES ? 0 : stage + 1) {
      u32 b[N_TILES][2];
      UNROLL for (int n = 0; n < N_TILES; n++) UNROLL for (int half = 0; half < 2; half++) {
        const u32 place = first + 8 * half + lane % 4 * 2, column = (8 * n + lane / 4) % PANEL;
        b[n][half] = selection.value(place, column) | selection.value(place + 1, column) << 16;
      }
      cp_async_wait_group<STAGES - 1>();
      sync_warp();
      UNROLL for (int m = 0; m < ROWS / 16; m++) {
        u32 a[4];
        ldmatrix_x4_trans(a, base + stage * STAGE_BYTES + (lane / 16 * 8 + lane % 8) * COLUMN_BYTES + 32 * m + lane / 8 % 2 * 16);
        UNROLL for (int n = 0; n < N_TILES; n++) mma(Element{}, sums[m][n], a, b[n][0], b[n][1]);
      }
      sync_warp();
      fetch(selection, first + STAGES * ROUND, stage);
    }
  }
};
