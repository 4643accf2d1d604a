// ---- The call: C = alpha A B + bias + beta C

struct Operands {
{{ params.members("Operands") }}
};

// Applies alpha, the bias and beta, and rounds. `old` is read only if beta is not zero, so C may start as NaN.
DEVICE Element epilogue(const Operands& call, Sum sum, u32 row, const Element& old) {
  sum *= call.alpha;
  if (call.bias) sum += widen(call.bias[row]);
  if (call.beta != 0) sum += call.beta * widen(old);
  Element result;
  narrow(result, sum);
  return result;
}
