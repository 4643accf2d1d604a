// An item is a piece of x times SUMS columns of the gradient. Neighbouring threads read the same columns.
constexpr u32 DEPTH = 4, TILE = SUMS / VECTOR;

struct Term { Piece x, gradient[TILE]; };

// A tile that overhangs the gradient repeats its last piece, and those sums are dropped.
DEVICE Term fetch(const Params& p, u32 node, u32 item) {
  const Piece* gradient = p.gradient + u64(node) * p.outputs;
  Term term = {p.x[u64(node) * p.inputs + item % p.inputs]};
  UNROLL for (u32 t = 0; t < TILE; t++) term.gradient[t] = gradient[min(item / p.inputs * TILE + t, p.outputs - 1)];
  return term;
}

DEVICE void add(const Params& p, u32 node, u32, State& state, const Term& term) {
  UNROLL for (int s = 0; s < SUMS; s++) {
    UNROLL for (int i = 0; i < VECTOR; i++) {
      const Sum more = state.sums[s][i] + widen(term.gradient[s / VECTOR][s % VECTOR]) * widen(term.x[i]);
      state.sums[s][i] = node < p.nodes ? more : state.sums[s][i];
    }
  }
}

DEVICE void finish(const Params& p, u32 group, u32 item, const State& state) {
  const u32 first = item / p.inputs * SUMS, rows = p.outputs * VECTOR;
  Sums* out = p.out + ((u64(group) * rows + first) * p.inputs + item % p.inputs);
  UNROLL for (int s = 0; s < SUMS; s++) if (first + s < rows) out[s * p.inputs] = state.sums[s];
}
