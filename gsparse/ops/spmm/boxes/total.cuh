// ---- TOTAL: a box lies in one row, and a team of threads shares it

// The team's first thread gets the total: by shuffles within a warp, and through shared memory beyond.
DEVICE Sums team_total(Sums sums, u32 team) {
  UNROLL for (int distance = 1; distance < WARP_THREADS; distance *= 2) {
    if (distance >= team) return sums;
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] += shfl_xor(sums[i], distance * LANES);
  }
  if (team > WARP_THREADS) {
    Sums* warp_sums = reinterpret_cast<Sums*>(shared_memory()) + threadIdx.x / 32 * LANES + threadIdx.x % LANES;
    if (NESTED) __syncthreads();  // an earlier pass may still read them
    if (threadIdx.x % 32 < LANES) *warp_sums = sums;
    __syncthreads();
    if ((threadIdx.x / LANES & (team - 1)) == 0) {
      _Pragma("unroll (SUMS > 8 ? 1 : 7)") for (int w = 1; w < MOST_THREADS / 32; w++) if (w * WARP_THREADS < team) sums += warp_sums[w * LANES];
    }
  }
  return sums;
}

template <int LOAD, Level JOIN> DEVICE void total_boxes(const Params& p, const Part& part, u32 pass) {
  const u32 team = 1u << part.team_bits, member = my_thread(pass) & (team - 1), place = my_thread(pass) >> part.team_bits;
  const u32 seat = min(place, part.seats - 1), fetched = part.boxes.fetch(seat);
  Sums sums = {};
  walk<LOAD, false>(p, part, pass, seat, sums, [] {});
  u32 target = place == seat ? part.boxes.value(seat, fetched) : NO_TARGET;

  if constexpr (JOIN != Level::thread) {
    if (member != team - 1) target = NO_TARGET;
    sums += carried_in<JOIN>(target == NO_TARGET ? sums : Sums{}, target != NO_TARGET);
  } else if (team > 1) {
    sums = team_total(sums, team);
    if (!ATOMIC && team * LANES == blockDim.x && target >= PIECE && target != NO_TARGET) {
      // A row that spans blocks can have hundreds of pieces, so the whole of the last block adds them.
      const Piece piece = piece_of(p, target);
      if (member == 0) *partial_sums(p, target - PIECE) = sums;
      __syncthreads();
      if (!__syncthreads_or(threadIdx.x == 0 && arrive(p, piece))) return;
      sums = team_total(add_pieces(p, piece, member, team), team);
      target = piece.row;
    }
    if (member != 0) return;
  }
  if (target != NO_TARGET) deliver(p, target, sums);
}
