// ---- The call: C = alpha A B + bias + beta C

struct Operands {
  const Element* b;     // columns of A x N
  Element* c;           // rows of A x N
  const Element* bias;  // one for each row of A, or null
  u8* scratch;          // this call's own; holds anything at the start
  u32* counters;        // zero at the start and at the end
  Sum alpha, beta;
};

// What a sum becomes in C. `old` is read only if beta asks for it, so C may start as NaN.
DEVICE Element finished(const Operands& call, Sum sum, u32 row, const Element& old) {
  sum *= call.alpha;
  if (call.bias) sum += widen(call.bias[row]);
  if (call.beta != 0) sum += call.beta * widen(old);
  Element result;
  narrow(result, sum);
  return result;
}
