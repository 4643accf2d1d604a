// An item is a piece. With `activations`, the gradient first passes backwards through the ReLU that gave them.
constexpr u32 DEPTH = HAS_ACTIVATIONS ? 4 : 8;

struct Term { Piece gradient, activation; };

DEVICE Term fetch(const Params& p, u32 node, u32 piece) {
  const u64 index = u64(node) * p.items + piece;
  return {p.gradient[index], HAS_ACTIVATIONS ? p.activations[index] : Piece{}};
}

DEVICE void add(const Params& p, u32 node, u32 piece, State& state, Term term) {
  UNROLL for (int i = 0; i < VECTOR; i++) {
    if (node >= p.nodes || (HAS_ACTIVATIONS && widen(term.activation[i]) <= 0)) term.gradient[i] = {};
    state.sums[0][i] += widen(term.gradient[i]);
  }
  if (HAS_ACTIVATIONS && node < p.nodes) p.passed[u64(node) * p.items + piece] = term.gradient;
}

DEVICE void finish(const Params& p, u32 group, u32 piece, const State& state) {
  p.out[u64(group) * p.items + piece] = state.sums[0];
}
