// ---- The steps before and after a dense product by cuBLAS. The including file defines Params and `copy_of_c`.

DEVICE Element& element_of_c(const Params& p, u32 row, u32 column) { return p.call.c[row * p.c_row_stride + column * p.c_column_stride]; }

// Saves a copy of C if beta is not zero. If there is a bias, C becomes bias + beta C, to which cuBLAS then adds.
DEVICE void prepare_c(const Params& p) {
  if (!p.call.bias && p.call.beta == 0) return;
  const bool by_column = p.c_row_stride == 1;
  const u32 lines = by_column ? p.columns : p.rows, length = by_column ? p.rows : p.columns;
  for (u32 line = blockIdx.x; line < lines; line += gridDim.x) {
    for (u32 along = blockIdx.y * blockDim.x + threadIdx.x; along < length; along += gridDim.y * blockDim.x) {
      const u32 row = by_column ? along : line;
      Element& c = element_of_c(p, row, by_column ? line : along);
      if (p.call.beta != 0) copy_of_c(p)[u64(line) * length + along] = c;
      if (p.call.bias) c = epilogue(p.call, 0, row, c);
    }
  }
}

// Recomputes the elements of C that are Inf or NaN. A block takes a square of C, with a thread for each of its rows and
// columns. An Inf or NaN in B shows in every row of its column, and one in A in every column of its row, so it is
// enough to test the square's first row and first column.
template <class Recompute> DEVICE void recompute_not_finite(const Params& p, Recompute recompute_element) {
  const u32 down = (p.rows - 1) / blockDim.x + 1, first_row = blockIdx.x % down * blockDim.x, first_column = blockIdx.x / down * blockDim.x;
  const u32 row = first_row + threadIdx.x, columns = min(p.columns - first_column, blockDim.x);
#if __CUDA_ARCH__ >= 900
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
#endif
  const float in_column = widen(element_of_c(p, min(row, p.rows - 1), first_column));
  const float in_row = widen(element_of_c(p, first_row, first_column + min(threadIdx.x, columns - 1)));
  if (!sync_threads_or(is_not_finite(in_column + in_row)) || row >= p.rows) return;
  for (u32 column = first_column; column < first_column + columns; column++) {
    Element& c = element_of_c(p, row, column);
    const u64 place = p.c_row_stride == 1 ? u64(column) * p.rows + row : u64(row) * p.columns + column;
    if (is_not_finite(widen(c))) c = epilogue(p.call, recompute_element(p, row, column), row, copy_of_c(p)[place]);
  }
}
