// A team gathers its row's columns in a hash table in shared memory, with linear probing.
constexpr u32 SLOTS = 2 * ENTRIES;

// As much of the slots as leaves this row's table at most half full: the rest need not be cleared.
struct Table {
  u32* columns;
  u32 shift;

  DEVICE Table(u32* slots, u32 entries) : columns(slots), shift(leading_zeros(2 * entries - 1)) {}
  DEVICE u32 size() const { return 1u << (32 - shift); }
  DEVICE u32 home_of(u32 column) const { return column * 0x9e3779b1u >> shift; }  // 2^32 over the golden ratio
  DEVICE u32 after(u32 slot) const { return (slot + 1) & (size() - 1); }

  // Returns the column's slot. Most products find their column there already, and need no atomic.
  template <class IfNew> DEVICE u32 insert(u32 column, IfNew if_new) const {
    for (u32 slot = home_of(column);; slot = after(slot)) {
      u32 found = peek(columns[slot]);
      if (found == NONE) found = compare_and_swap(columns + slot, NONE, column);
      if (found == NONE) if_new();
      if (found == NONE || found == column) return slot;
    }
  }

  DEVICE u32 find(u32 column) const {
    u32 slot = home_of(column);
    while (columns[slot] != column) slot = after(slot);
    return slot;
  }
};

{% if fills %}
{% include "spgemm/sort.cuh" %}

struct Shared {
  Vector<u32, KEYS> distinct[TEAM];  // the row's columns: as they came, then sorted
  Segments segments;
  Value sums[SLOTS];
  u32 slots[SLOTS];
  u32 distinct_count;
};

DEVICE void serve_bin(const Params& p) {
  for_each_row<Shared>(p, [&](u32 row, Shared& s) {
    const u64 offset = load_constant(p.c_offsets + row);
    const u32 entries = load_constant(p.c_offsets + row + 1) - offset;
    const Table table(s.slots, entries);
    u32* distinct = reinterpret_cast<u32*>(s.distinct);
    NO_UNROLL for (u32 slot = member(); slot < table.size(); slot += TEAM) s.slots[slot] = NONE, s.sums[slot] = 0;
    if (member() == 0) s.distinct_count = 0;

    for_each_product<true>(p, row, s.segments, [&](u32 column, Value product) {
      bool is_new = false;
      add_atomically(s.sums + table.insert(column, [&] { is_new = true; }), product);
      if (is_new && !p.c_columns_known) distinct[fetch_and_add(&s.distinct_count, 1u)] = column;
    });

    // Only the columns are sorted. Each then finds its sum in the table.
    if (!p.c_columns_known) sort(s.distinct, entries);
    NO_UNROLL for (u32 i = member(); i < entries; i += TEAM) {
      const u32 column = p.c_columns_known ? u32(p.c_columns[offset + i]) : distinct[i];
      if (!p.c_columns_known) p.c_columns[offset + i] = column;
      p.c_values[offset + i] = s.sums[table.find(column)];
    }
  });
}
{% else %}
struct Shared {
  Segments segments;
  u32 slots[SLOTS];
};

DEVICE void serve_bin(const Params& p) {
  for_each_row<Shared>(p, [&](u32 row, Shared& s) {
    const Table table(s.slots, p.rows[row].entries);
    NO_UNROLL for (u32 slot = member(); slot < table.size(); slot += TEAM) s.slots[slot] = NONE;
    u32 entries = 0;
    for_each_product<false>(p, row, s.segments, [&](u32 column, Value) { table.insert(column, [&] { entries++; }); });
    entries = reduce_team(entries, sum_of, s.segments.partials);
    if (member() == 0) p.rows[row].entries = entries;
  });
}
{% endif %}
