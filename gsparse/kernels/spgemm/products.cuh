// A team walks a row's products. The rows of B that TEAM entries of A select are laid end to end, and each warp takes
// an equal share, 32 neighbouring products at a step. So no lane idles, whether those rows are short, long or both.
//
//   segments   |0 0 0|1|2 2 2 2 2 2 2 2 2 2 2 2|3 3|4 4 4 4 4 4|
//   warps      |    first warp     |    second warp    | third |

struct Segments {  // the rows of B that are not empty
  Partials partials;
  Value factors[FILLS ? TEAM : 1];  // A's values
  u32 ends[TEAM];                   // among the products
  u32 shifts[TEAM];                 // from a product's number to its entry of B
};

struct WholeRows { DEVICE void operator()(u32&, u32&) const {} };

// Calls visit(column, product), after clip(begin, end) has had the chance to narrow each row of B. It synchronises the
// team before the first visit and after the last.
template <bool WithValues, class Visit, class Clip = WholeRows>
DEVICE void for_each_product(const Params& p, u32 row, Segments& s, Visit visit, Clip clip = {}) {
  const u32 row_end = index_at(p.a.offsets + 1, row);
  for (u32 chunk = index_at(p.a.offsets, row); chunk < row_end; chunk += TEAM) {
    u32 begin = 0, end = 0;
    Value factor = 0;
    if (const u32 i = chunk + member(); i < row_end) {
      const u32 k = index_at(p.a.columns, i);
      if constexpr (WithValues) factor = load_constant(p.a.values + i);
      begin = index_at(p.b.offsets, k), end = index_at(p.b.offsets + 1, k);
      clip(begin, end);
    }
    const Scan<u64> scan = scan_team(u64(begin < end) << 32 | (end - begin), s.partials);
    if (begin < end) {
      const u32 segment = scan.before >> 32;
      s.shifts[segment] = begin - u32(scan.before);
      s.ends[segment] = u32(scan.before) + end - begin;
      if constexpr (WithValues) s.factors[segment] = factor;
    }
    sync_team();

    const u32 segments = scan.total >> 32, products = u32(scan.total), share = (products + TEAM - 1) / TEAM * 32;
    const u32 from = WARPS == 1 ? 0 : warp() * share, to = min(from + share, products);
    u32 segment = WARPS == 1 || from >= to ? 0 : first_where(0, segments, [&](u32 i) { return s.ends[i] > from; });
    NO_UNROLL for (u32 base = from; base < to; base += 32 * DEPTH) {
      u32 columns[DEPTH];
      Value factors[DEPTH] = {}, values[DEPTH] = {};  // multiplied only once all loads are under way
      UNROLL for (u32 d = 0; d < DEPTH; d++) {
        // Each lane looks at one of the next 32 segments, and marks the lane at which that ends. No search is needed.
        const u32 step = base + 32 * d;
        const u32 last_lane = segment + lane() < segments ? s.ends[segment + lane()] - 1 - step : NONE;
        const u32 last_lanes = or_of_warp(last_lane < 32 ? 1u << last_lane : 0);
        const u32 mine = min(segment + count_bits(last_lanes & ((1u << lane()) - 1)), segments - 1);
        segment += count_bits(last_lanes);
        // Lanes past the end load B's first entry, so that no branch comes between the loads.
        const u32 entry = step + lane() < to ? s.shifts[mine] + step + lane() : 0;
        columns[d] = index_at(p.b.columns, entry);
        if constexpr (WithValues) factors[d] = s.factors[mine], values[d] = load_constant(p.b.values + entry);
      }
      UNROLL for (u32 d = 0; d < DEPTH; d++) if (base + 32 * d + lane() < to) visit(columns[d], factors[d] * values[d]);
    }
    sync_team();
  }
}

// Calls serve(row, shared) for this team's rows of the bin.
template <class Shared, class Serve> DEVICE void for_each_row(const Params& p, Serve serve) {
  constexpr u32 TEAMS = THREADS / TEAM;
  static_assert(TEAMS * sizeof(Shared) <= SHARED_BYTES);
  const u32 team = TEAMS == 1 ? 0 : warp();
  for (u32 i = blockIdx.x * TEAMS + team; i < p.size; i += gridDim.x * TEAMS) {
    serve(load_constant(p.list + i), reinterpret_cast<Shared*>(shared_memory())[team]);
    sync_team();
  }
}

// For a word that the team's other threads change meanwhile.
DEVICE u32 peek(const u32& word) { return *static_cast<const volatile u32*>(&word); }
