{% if fills %}
{% include "spgemm/sums.cuh" %}

DEVICE void serve_bin(const Params& p) {
  for_each_row(p, [&](u32 row, Shared s) {
    const Row known = ldg(p.rows + row);
    const Value* const sums = add_up(p, walk_of_row(p, row), known.first, known.span, s);
    write_row(p, row, known, s.stage.partials, [&](u32 at) { return sums[at]; });
  });
}
{% else %}
// A byte for every column. All who write one write the same, so none needs an atomic.
DEVICE void serve_bin(const Params& p) {
  for_each_row(p, [&](u32 row, Shared s) {
    const Row known = p.rows[row];
    u32* const words = s.accumulator<u32>();
    set_all(words, (known.span + 3) / 4, 0u);
    walk_of_row(p, row).run<false>(p, s.stage, [&](u32 column, Value) { s.accumulator<u8>()[column - known.first] = 1; });
    u32 entries = 0;
    NO_UNROLL for (u32 at = 16 * member(); at < known.span; at += 16 * TEAM) {
      const auto four = *reinterpret_cast<Vector<u32, 4>*>(words + at / 4);
      entries = dp4a(four[0] + four[1] + four[2] + four[3], 0x01010101, entries);
    }
    entries = reduce_team(entries, sum_of, s.stage.partials);
    if (member() == 0) p.rows[row].entries = entries;
  });
}
{% endif %}
