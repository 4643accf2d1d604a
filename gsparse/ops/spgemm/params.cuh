[[maybe_unused]] constexpr u32 NONE = ~0u;  // This stands for no column, and is greater than all columns.

struct Operand {
{{ params.members("Operand") }}
};

// What is known of a row of C. The operands have under 2^31 entries and no duplicates, so each number fits.
struct alignas(16) Row {
  u32 products;     // With the panel accumulator, this counts the parts that have arrived instead.
  u32 first, span;  // These give the range of its columns.
  u32 entries;      // Until the entries have been counted, this is an upper bound.
};

// The counts that the host needs. Each product finds them zero, and leaves them so.
struct Tally {
  u64 flaws;  // This is zero only if both operands are sorted CSR without duplicates.
  u64 fewest_entries, entries;
  u64 counting[MAX_BINS], filling[MAX_BINS];  // These count the rows in each bin.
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
