// ---- A thread's walk through its slots, which lie as [step][load][sibling], so that a warp's loads coalesce

constexpr u32 PADDING = Index(~0u);
constexpr Bits ABSENT = Bits(~0ull);  // the value of a bundle's row that lacks the column

template <class T> DEVICE T load_matrix(const T* from) { return STREAM_A ? ldcs(from) : ldg(from); }

// N items that stay in the words they were loaded as: taking narrow items apart early would wait for the load.
template <class T, int N> struct Packed {
  Vector<T, N> items;
  DEVICE T operator[](int i) const { return items[i]; }
};
template <class T, int N> requires(sizeof(T) < 4 && N * sizeof(T) >= 4) struct Packed<T, N> {
  Vector<u32, N * sizeof(T) / 4> words;
  DEVICE T operator[](int i) const { return words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8; }
};

// A thread's N items of one step, in loads of at most 16 bytes.
template <class T, int N> class Items {
  static constexpr int AT_ONCE = N * sizeof(T) < 16 ? N : 16 / sizeof(T), LOADS = N / AT_ONCE;
  Packed<T, AT_ONCE> loaded[LOADS];

 public:
  using Array = const Packed<T, AT_ONCE>*;

  // What `load` takes as this thread's array.
  static DEVICE Array mine(const u8* array) { return keep_in_register(reinterpret_cast<Array>(array) + threadIdx.x / LANES % SIBLINGS); }
  DEVICE void load(Array array, u32 step) { UNROLL for (int i = 0; i < LOADS; i++) loaded[i] = load_matrix(offset_pointer(array, step, SIBLINGS * N * sizeof(T)) + i * SIBLINGS); }
  DEVICE T operator[](int i) const { return loaded[i / AT_ONCE][i % AT_ONCE]; }
};

DEVICE Sum as_sum(Bits bits) { return widen(__builtin_bit_cast(Element, bits)); }

// This lane's columns of the rows of B from `base` on. Lanes past B's last column read its first, and their sums are dropped.
class Gather {
  using Row = Packed<Bits, VECTOR>;
  const Pitch pitch;
  const Row* b;

  DEVICE const Row* row(const Row* first, u32 k) const {
    if constexpr (sizeof(Pitch) == 4) return offset_pointer(first, k, pitch);
    else return reinterpret_cast<const Row*>(reinterpret_cast<const u8*>(first) + k * pitch);
  }

 public:
  DEVICE Gather(const Params& p, u32 base) : pitch(WHOLE ? PANEL * sizeof(Element) : p.b_pitch) {
    const u32 column = has_column(p) ? my_column() : 0;
    b = reinterpret_cast<const Row*>(p.call.b + column * column_stride(p.b_column_stride));
    b = keep_in_register(RELATIVE ? row(b, base) : b);
  }

  // Loads row k, unless k is padding.
  DEVICE bool operator()(Row (&into)[VECTORS], u32 k) const {
    const Row* from = row(b, k);
    if (k != PADDING) UNROLL for (int v = 0; v < VECTORS; v++) into[v] = ldg(from + v * LANES);
    return k != PADDING;
  }
};

// Adds each product of this thread to `sums`, and calls `at_mark` after those that are marked.
// The next step's columns are loaded while this step's values and rows of B are on their way.
template <int LOAD, bool MARKED, class AtMark> DEVICE void walk(const Params& p, const Part& part, u32 pass, u32 seat, Sums& sums, AtMark at_mark) {
  const u32 group = my_thread(pass) / SIBLINGS;
  const u32 fetched[] = {part.offsets.fetch(group), part.offsets.fetch(group + 1), RELATIVE ? part.extra.fetch(seat) : 0};
  u32 step = part.offsets.value(group, fetched[0]);
  const u32 end = part.offsets.value(group + 1, fetched[1]);
  if (step == end) return;

  Items<Index, LOAD> columns;
  Items<Bits, LOAD * BUNDLE> values;
  Items<u8, 1> marks;
  const auto my_columns = columns.mine(part.columns);
  columns.load(my_columns, step);
  const auto my_values = values.mine(part.values);
  const auto my_marks = marks.mine(part.marks);
  const Gather gather(p, RELATIVE ? part.extra.value(seat, fetched[2]) : 0);
  NO_UNROLL do {
    values.load(my_values, step);
    if (MARKED) marks.load(my_marks, step);
    Packed<Bits, VECTOR> rows[LOAD][VECTORS];
    bool real[LOAD];
    UNROLL for (int i = 0; i < LOAD; i++) real[i] = gather(rows[i], keep_in_register(u32(columns[i])));
    if (++step != end) columns.load(my_columns, step);

    // Padding adds nothing, not even zero times an infinity. Under an `if`, ptxas would begin to add between the loads.
    UNROLL for (int i = 0; i < LOAD; i++) {
      UNROLL for (int member = 0; member < BUNDLE; member++) {
        const Bits value = values[i * BUNDLE + member];
        UNROLL for (int n = 0; n < VECTORS * VECTOR; n++) {
          Sum& sum = sums[member * VECTORS * VECTOR + n];
          const Sum more = sum + as_sum(value) * as_sum(rows[i][n / VECTOR][n % VECTOR]);
          sum = (BUNDLE > 1 ? value != ABSENT : real[i]) ? more : sum;
        }
      }
      if (MARKED && marks[0] >> i & 1) at_mark();
    }
  } while (step != end);
}
