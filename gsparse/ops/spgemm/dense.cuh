{% if fills %}
{% include "spgemm/sums.cuh" %}

DEVICE void process_bin(const Params& p) {
  for_each_row(p, [&](u32 row, Shared s) {
    const Row info = ldg(p.rows + row);
    const Value* const sums = accumulate(p, walk_of_row(p, row), info.first, info.span, s);
    write_row(p, row, info, s.stage.storage, [&](u32 at) { return sums[at]; });
  });
}
{% else %}
// Counts with a flag byte for every column. All writers of a byte write the same value, so none needs an atomic.
DEVICE void process_bin(const Params& p) {
  for_each_row(p, [&](u32 row, Shared s) {
    const Row info = p.rows[row];
    u32* const words = s.accumulator<u32>();
    fill(words, (info.span + 3) / 4, 0u);
    walk_of_row(p, row).run<false>(p, s.stage, [&](u32 column, Value) { s.accumulator<u8>()[column - info.first] = 1; });
    u32 entries = 0;
    NO_UNROLL for (u32 at = 16 * team_rank(); at < info.span; at += 16 * TEAM) {
      const auto four = *reinterpret_cast<Vector<u32, 4>*>(words + at / 4);
      entries = dp4a(four[0] + four[1] + four[2] + four[3], 0x01010101, entries);
    }
    entries = reduce_team(entries, sum_op, s.stage.storage);
    if (team_rank() == 0) p.rows[row].entries = entries;
  });
}
{% endif %}
