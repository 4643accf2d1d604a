// A team marks its row's columns in a bitmap in shared memory. An entry's place in the row is then the number of marks
// before its own, so nothing is sorted. A row that spans more than SPAN columns is taken one window at a time.

struct Window {
  u32 first, width;
  bool is_whole_row;
  u32 next = NONE;  // the least column past the window that this thread has seen

  DEVICE u32 words() const { return (width + 31) / 32; }

  // Calls visit(column - first, product) for the products in the window.
  template <bool WithValues, class Visit> DEVICE void walk(const Params& p, u32 row, Segments& segments, Visit visit) {
    const auto clip = [&](u32& begin, u32& end) {
      if (is_whole_row) return;
      begin = first_where(begin, end, [&](u32 i) { return index_at(p.b.columns, i) >= first; });
      const u32 stop = first_where(begin, end, [&](u32 i) { return index_at(p.b.columns, i) >= first + width; });
      if (stop < end) next = min(next, index_at(p.b.columns, stop));
      end = stop;
    };
    for_each_product<WithValues>(p, row, segments, [&](u32 column, Value product) { visit(column - first, product); }, clip);
  }
};

// Each window begins at an entry, so empty stretches cost nothing. `serve` must walk it.
template <class Serve> DEVICE void for_each_window(const Row& known, Partials& partials, Serve serve) {
  for (u32 first = known.first; first != NONE;) {
    Window window{first, min(known.first + known.span - first, SPAN), known.span <= SPAN};
    serve(window);
    first = window.is_whole_row ? NONE : reduce_team(window.next, least_of, partials);
    sync_team();
  }
}

// Most products find their mark set already, and need no atomic.
DEVICE void mark(u32& word, u32 at) {
  if (!(peek(word) >> at % 32 & 1)) or_atomically(&word, 1u << at % 32);
}

{% if fills %}
struct alignas(8) Marks {
  u32 bits, before;  // of 32 columns, and how many marks precede them

  DEVICE u32 place_of(u32 at) const { return before + count_bits(bits & ((1u << at % 32) - 1)); }
};

struct Shared {
  Segments segments;
  Marks marks[SPAN / 32];
  Value sums[ENTRIES];
};

// Fills in `before`, and returns the number of marks.
DEVICE u32 number_marks(Shared& s, u32 words) {
  const u32 run = (words + TEAM - 1) / TEAM | 1;  // odd, against bank conflicts
  const u32 begin = member() * run, end = min(begin + run, words);
  u32 count = 0;
  NO_UNROLL for (u32 i = begin; i < end; i++) count += count_bits(s.marks[i].bits);
  auto [before, total] = scan_team(count, s.segments.partials);
  NO_UNROLL for (u32 i = begin; i < end; i++) s.marks[i].before = before, before += count_bits(s.marks[i].bits);
  sync_team();
  return total;
}

// A window so narrow that each column has a sum of its own, which takes one walk. Returns its entries.
DEVICE u32 fill_dense(const Params& p, u32 row, Window& window, u64 offset, Shared& s) {
  NO_UNROLL for (u32 at = member(); at < window.width; at += TEAM) s.sums[at] = 0;
  window.walk<true>(p, row, s.segments, [&](u32 at, Value product) {
    mark(s.marks[at / 32].bits, at);
    add_atomically(s.sums + at, product);
  });
  const u32 entries = number_marks(s, window.words());
  NO_UNROLL for (u32 at = member(); at < window.width; at += TEAM) {
    const Marks marks = s.marks[at / 32];
    if (!(marks.bits >> at % 32 & 1)) continue;
    p.c_values[offset + marks.place_of(at)] = s.sums[at];
    if (!p.c_columns_known) p.c_columns[offset + marks.place_of(at)] = window.first + at;
  }
  return entries;
}

// Any other window: one walk marks, and a second adds each product at its place. Returns its entries.
DEVICE u32 fill_packed(const Params& p, u32 row, Window& window, u64 offset, u32 row_entries, Shared& s) {
  const auto mark_at = [&](u32 at, Value = 0) { mark(s.marks[at / 32].bits, at); };
  if (p.c_columns_known && window.is_whole_row) {
    sync_team();
    NO_UNROLL for (u32 i = member(); i < row_entries; i += TEAM) mark_at(u32(p.c_columns[offset + i]) - window.first);
    sync_team();
  } else {
    window.walk<false>(p, row, s.segments, mark_at);
  }
  const u32 entries = number_marks(s, window.words());

  NO_UNROLL for (u32 i = member(); i < window.words() && !p.c_columns_known; i += TEAM) {
    for (auto [bits, place] = s.marks[i]; bits; bits &= bits - 1)
      p.c_columns[offset + place++] = window.first + 32 * i + count_bits(~bits & (bits - 1));
  }

  const auto add_up_in = [&](Value* sums) {
    NO_UNROLL for (u32 i = member(); i < entries; i += TEAM) sums[i] = 0;
    window.walk<true>(p, row, s.segments, [&](u32 at, Value product) {
      const Marks marks = s.marks[at / 32];
      add_atomically(sums + marks.place_of(at), product);
    });
  };
  if (entries > ENTRIES) {
    add_up_in(p.c_values + offset);
  } else {
    add_up_in(s.sums);
    NO_UNROLL for (u32 i = member(); i < entries; i += TEAM) p.c_values[offset + i] = s.sums[i];
  }
  return entries;
}

DEVICE void serve_bin(const Params& p) {
  for_each_row<Shared>(p, [&](u32 row, Shared& s) {
    const Row known = p.rows[row];
    u64 offset = load_constant(p.c_offsets + row);
    for_each_window(known, s.segments.partials, [&](Window& window) {
      NO_UNROLL for (u32 i = member(); i < window.words(); i += TEAM) s.marks[i].bits = 0;
      offset += window.width <= ENTRIES ? fill_dense(p, row, window, offset, s) : fill_packed(p, row, window, offset, known.entries, s);
    });
  });
}
{% else %}
struct Shared {
  Segments segments;
  u32 bits[SPAN / 32];
};

DEVICE void serve_bin(const Params& p) {
  for_each_row<Shared>(p, [&](u32 row, Shared& s) {
    const Row known = p.rows[row];
    u32 entries = 0;
    for_each_window(known, s.segments.partials, [&](Window& window) {
      NO_UNROLL for (u32 i = member(); i < window.words(); i += TEAM) s.bits[i] = 0;
      window.walk<false>(p, row, s.segments, [&](u32 at, Value) { mark(s.bits[at / 32], at); });
      NO_UNROLL for (u32 i = member(); i < window.words(); i += TEAM) entries += count_bits(s.bits[i]);
    });
    entries = reduce_team(entries, sum_of, s.segments.partials);
    if (member() == 0) p.rows[row].entries = entries;
  });
}
{% endif %}
