[[maybe_unused]] constexpr u32 NONE = ~0u;  // no column, and greater than all

struct Operand {
{{ params.members("Operand") }}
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
  u64 counting[MAX_BINS], filling[MAX_BINS];  // the rows in each bin
  u32 started_blocks, finished_blocks;
};

{% if step is defined %}
struct Limits {
{{ params.members("Limits") }}
};

{% endif %}
struct Params {
{{ params.members("Params") }}
};

DEVICE u32 index_at(const Index* array, u64 i) { return u32(ldg(array + i)); }
