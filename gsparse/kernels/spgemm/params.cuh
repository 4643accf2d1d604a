[[maybe_unused]] constexpr u32 NONE = ~0u;  // no column, and greater than all

struct Operand {
  const Index* offsets;
  const Index* columns;
  const Value* values;
  u32 rows, entries;
};

// What is known of a row of C. The operands have under 2^31 entries and no duplicates, so each number fits.
struct alignas(16) Row {
  u32 products;
  u32 first, span;  // of its columns
  u32 entries;      // until they have been counted, the most that there could be
};

// All that the host reads. It starts as zeros.
struct Tally {
  u64 flaws;  // zero only if both operands are sorted CSR without duplicates
  u64 products, fewest_entries, entries;
  u64 counting[MOST_BINS], filling[MOST_BINS];  // the rows in each bin
};

struct Params {
  Operand a, b;
  Tally* tally;
  Row* rows;
  u64* tiles;  // the entries in each tile of rows
  u64 width;   // of B and C
  Index* c_offsets;
  Index* c_columns;
  Value* c_values;
  u64 c_columns_known;  // by an earlier call, so they are read and not written
  u32* list;            // a bin's rows, or the first of all bins' lists, which lie a.rows apart
  u64 size;             // a bin's rows; for the survey, the lanes that share a row; else the rows in a tile
};

DEVICE u32 index_at(const Index* array, u64 i) { return u32(load_constant(array + i)); }
