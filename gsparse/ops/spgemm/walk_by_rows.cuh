// Each warp takes an equal share of the ways, and each group of LANES lanes walks DEPTH rows of B side by side.
// It costs next to nothing, but lanes idle unless those rows are alike in length.
constexpr u32 GROUPS = 32 / LANES;
static_assert(32 % (GROUPS * DEPTH) == 0);

struct alignas(16) WalkStorage { ReduceStorage storage; };

struct Walk {
  u32 begin, end;

  // Calls visit(column, product). It synchronises the team before the first visit and after the last.
  template <bool WithValues, class Visit, class Clip = NoClip>
  DEVICE void run(const Params& p, WalkStorage&, Visit visit, Clip clip = {}) {
    const u32 share = (end - begin + WARPS - 1) / WARPS;
    const u32 from = WARPS == 1 ? begin : begin + warp() * share, to = min(from + share, end);
    sync_team();
    for (u32 chunk = from; chunk < to; chunk += 32) {
      const Way mine = way_at(p, chunk + lane(), to, clip);
      NO_UNROLL for (u32 taken = 0; taken < min(to - chunk, 32u); taken += GROUPS * DEPTH) {
        Way ways[DEPTH];
        UNROLL for (u32 d = 0; d < DEPTH; d++) {
          const u32 source = taken + d * GROUPS + lane() / LANES;
          ways[d].begin = shfl(mine.begin, source) + lane() % LANES, ways[d].end = shfl(mine.end, source);
          if constexpr (WithValues) ways[d].factor = shfl(mine.factor, source);
        }
        while (ballot(step<WithValues>(p, ways, visit))) {}
      }
    }
    sync_team();
  }

  // Visits one product of each way, and returns whether this lane has more.
  template <bool WithValues, class Visit> static DEVICE bool step(const Params& p, Way (&ways)[DEPTH], Visit visit) {
    u32 columns[DEPTH] = {};
    Value values[DEPTH] = {};
    UNROLL for (u32 d = 0; d < DEPTH; d++)
      load_entry_if<WithValues>(ways[d].begin < ways[d].end, p, ways[d].begin, columns[d], values[d]);
    bool has_more = false;
    UNROLL for (u32 d = 0; d < DEPTH; d++) {
      if (ways[d].begin < ways[d].end) visit(columns[d], ways[d].factor * values[d]);
      if constexpr (WithValues) sync_warp();
      ways[d].begin += LANES;
      has_more |= ways[d].begin < ways[d].end;
    }
    return has_more;
  }
};
