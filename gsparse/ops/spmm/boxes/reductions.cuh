{% if routines | rejectattr("join", "eq", "thread") | first is defined %}
// ---- Joining the boxes of a warp or block: BITMAP above TOTAL, SEGMENT above BITMAP

// Returns the carry into this box: the sum that the boxes before it left open. It is a segmented scan over `tail`, each
// box's open sum, in which a box that `closes` a sum starts a new segment.
template <Level JOIN> DEVICE Sums scan_carry(Sums tail, bool closes) {
  Sums carry = {};
  if constexpr (JOIN == Level::thread) return carry;
  const int lane = threadIdx.x % 32, thread = lane / LANES, warp = threadIdx.x / 32;
  const u32 closing_lanes = ballot(closes), earlier = closing_lanes & ((1u << thread * LANES) - 1);
  const int segment = closes ? thread : earlier ? (31 - clz(earlier)) / LANES : 0;
  auto shift_up = [](Sums sums, int threads) {
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = shfl_up(sums[i], threads * LANES);
    return sums;
  };
  UNROLL for (int distance = 1; distance < WARP_THREADS; distance *= 2) {
    const Sums before = shift_up(tail, distance);
    if (thread - distance >= segment) tail += before;
  }
  if constexpr (WARP_THREADS > 1) {
    const Sums before = shift_up(tail, 1);
    if (thread > 0) carry = before;
  }
  if constexpr (JOIN == Level::block) {
    Sums* warp_tails = reinterpret_cast<Sums*>(shared_memory());
    u32* warp_closes = reinterpret_cast<u32*>(warp_tails + blockDim.x / 32 * LANES);
    if (NESTED) sync_threads();  // An earlier pass may still be reading them.
    if (thread == WARP_THREADS - 1) warp_tails[warp * LANES + lane % LANES] = tail;
    if (lane == 0) warp_closes[warp] = closing_lanes;
    sync_threads();
    for (int w = warp - 1; closes && !earlier && w >= 0; w--) {
      carry += warp_tails[w * LANES + lane % LANES];
      if (warp_closes[w]) break;
    }
  }
  return carry;
}

{% else %}
template <Level JOIN> DEVICE Sums scan_carry(Sums, bool) { return {}; }

{% endif %}
{% if routines | rejectattr("multirow") | first is defined %}
// ---- TOTAL: a box lies in one row, and a team of threads shares it

// Reduces into the team's first thread: by shuffles within a warp, and through shared memory between warps.
DEVICE Sums reduce_team(Sums sums, u32 team) {
  UNROLL for (int distance = 1; distance < WARP_THREADS; distance *= 2) {
    if (distance >= team) return sums;
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] += shfl_xor(sums[i], distance * LANES);
  }
  if (team > WARP_THREADS) {
    Sums* warp_sums = reinterpret_cast<Sums*>(shared_memory()) + threadIdx.x / 32 * LANES + threadIdx.x % LANES;
    if (NESTED) sync_threads();  // An earlier pass may still be reading them.
    if (threadIdx.x % 32 < LANES) *warp_sums = sums;
    sync_threads();
    if ((threadIdx.x / LANES & (team - 1)) == 0) {
      _Pragma("unroll (SUMS > 8 ? 1 : 7)") for (int w = 1; w < MAX_THREADS / 32; w++) if (w * WARP_THREADS < team) sums += warp_sums[w * LANES];
    }
  }
  return sums;
}

template <int LOAD, Level JOIN> DEVICE void total_boxes(const Params& p, const Part& part, u32 pass) {
  const u32 team = 1u << part.team_bits, member = thread_index(pass) & (team - 1), place = thread_index(pass) >> part.team_bits;
  const u32 worker = min(place, part.workers - 1), fetched = part.boxes.fetch(worker);
  Sums sums = {};
  walk<LOAD, false>(p, part, pass, worker, sums, [] {});
  u32 target = place == worker ? part.boxes.value(worker, fetched) : NO_TARGET;

  if constexpr (JOIN != Level::thread) {
    if (member != team - 1) target = NO_TARGET;
    sums += scan_carry<JOIN>(target == NO_TARGET ? sums : Sums{}, target != NO_TARGET);
  } else if (team > 1) {
    sums = reduce_team(sums, team);
    if (!ATOMIC && team * LANES == blockDim.x && target >= PIECE && target != NO_TARGET) {
      // A row that spans blocks can have hundreds of pieces, so the whole of the last block adds them.
      const Piece piece = piece_of(p, target);
      if (member == 0) *partial_sums(p, target - PIECE) = sums;
      sync_threads();
      if (!sync_threads_or(threadIdx.x == 0 && arrive(p, piece))) return;
      sums = reduce_team(reduce_pieces(p, piece, member, team), team);
      target = piece.row;
    }
    if (member != 0) return;
  }
  if (target != NO_TARGET) write_sum(p, target, sums);
}

{% endif %}
{% if routines | selectattr("multirow") | first is defined %}
// ---- BITMAP: a thread's box holds several rows, and a bit marks where each ends. Only its first and last can be split.

template <int LOAD, Level JOIN> DEVICE void bitmap_boxes(const Params& p, const Part& part, u32 pass) {
  const u32 worker = thread_index(pass), box = worker < part.workers ? part.boxes.value(worker, part.boxes.fetch(worker)) : 0;
  const u32 first = box / 2, first_fetched = part.extra.fetch(first);
  u32 open = first, fetched = first_fetched;  // A sum's target is prefetched while the sum grows.
  Sums sums = {}, head = {};                  // The first sum is held back until the carry from earlier boxes is known.
  walk<LOAD, true>(p, part, pass, worker, sums, [&] {
    if (open == first) head = sums;
    else write_row(p, part.extra.value(open, fetched), sums);
    sums = {}, fetched = part.extra.fetch(++open);
  });
  const bool has_head = open != first, ends_sum = box % 2;
  const Sums carry = scan_carry<JOIN>(ends_sum ? Sums{} : sums, has_head || ends_sum);
  if (has_head) head += carry;
  else sums += carry;
  NO_UNROLL for (int last = !has_head; last <= ends_sum; last++)
    write_sum(p, last ? part.extra.value(open, fetched) : part.extra.value(first, first_fetched), last ? sums : head);
}

{% endif %}
