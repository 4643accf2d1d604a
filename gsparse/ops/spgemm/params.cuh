[[maybe_unused]] constexpr u32 NONE = ~0u;  // no column, and greater than all

struct Operand {
  const Index* offsets;
  const Index* columns;
  const Value* values;
  u32 rows, entries;
};

// What is known of a row of C. The operands have under 2^31 entries and no duplicates, so each number fits.
struct alignas(16) Row {
  u32 products;     // in a panel, the parts that have arrived instead
  u32 first, span;  // of its columns
  u32 entries;      // until they have been counted, the most that there could be
};

// All that the host is told. Each product finds it zero, and leaves it so.
struct Tally {
  u64 flaws;  // zero only if both operands are sorted CSR without duplicates
  u64 fewest_entries, entries;
  u64 counting[MOST_BINS], filling[MOST_BINS];  // the rows in each bin
  u32 started_blocks, finished_blocks;
};

struct Limits { u32 ways, products, entries, span, spread; };

struct Params {
  Operand a, b;
  Tally* tally;
  u64* mailbox;  // in the host's memory
  Row* rows;
  u64* tiles;        // one more than the entries in each tile of rows, or 0 until that is known
  u32* lists;        // of each bin's rows, a.rows apart
  Value* panel;      // dense rows of C, each in several parts
  u64 width;         // of B and C
  u64 most_entries;  // that the device could hold
  Index* c_offsets;
  Index* c_columns;
  Value* c_values;
  u64 c_columns_known;  // by an earlier call, so they are read and not written
{% if step is defined %}
  u32 size;        // for the survey, the lanes that share a row; else the rows in a tile
  u32 row_blocks;  // of the survey: those that look at rows, while the others check the operands
  u64 tells_host;
  Limits limits[MOST_BINS];  // the last bin's are none
{% else %}
  u32 size;  // the bin's rows, or 0 if only the tally knows them
  u32 bin;
  u32 span, entries;  // that a team's shared memory has room for
  u32 team_bytes;
  u32 parts;  // of each row of a panel
{% endif %}
};

DEVICE u32 index_at(const Index* array, u64 i) { return u32(ldg(array + i)); }
