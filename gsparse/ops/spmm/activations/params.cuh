// ---- The problem

struct Params {
  Operands call;
  const u8* a;  // column by column
  i64 b_row_stride, b_column_stride, c_row_stride, c_column_stride;
  u32 rows, depth, columns;  // M, K and N
  u32 pitch;                 // the weights from one column of A to the next
  u32 limit;                 // the bits of the largest magnitude that does not pass the threshold
  u32 panels, split;         // the blocks that share rows: for other columns of B, and for other slices of K
  u32 slice;                 // a multiple of 8
};

// Bits 15 and 31 tell which of two entries of B pass. Magnitudes are ordered as their bits are, with infinity and NaN last.
DEVICE u32 passing(u32 pair, u32 limit) { return ((pair & 0x7fff7fff) + (0x7fff - limit) * 0x10001) & 0x80008000; }

// The same two entries, with zero for each that does not pass.
DEVICE u32 thresholded(u32 pair, u32 limit) { return pair & prmt(passing(pair, limit), 0, 0xbb99); }
