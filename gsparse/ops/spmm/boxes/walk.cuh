// ---- The main loop. A part's nonzeros lie in slots, interleaved so that a warp's loads coalesce:
//
//             sibling 0   sibling 1   sibling 2
//   step 0  | a0 a1     | b0 b1     | c0 c1     |     a step is LOAD slots of each thread
//   step 1  | a2 a3     | b2  -     |  -  -     |     - is padding

constexpr u32 PADDING = Index(~0u);
constexpr Bits ABSENT = Bits(~0ull);  // This value marks a row of a bundle that lacks the column.

// Beside a wide B, a warp's step is only a few bytes of A. Fetching more at once saves its next steps a trip to memory.
template <class T> DEVICE T load_matrix(const T* from) {
  if constexpr (PANEL * sizeof(Element) >= 128) return ldg_l2_256<STREAM_A>(from);
  else return STREAM_A ? ldcs(from) : ldg(from);
}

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

  // Returns this thread's pointer into an array, as `load` takes it.
  static DEVICE Array for_this_thread(const u8* array) { return keep_in_register(reinterpret_cast<Array>(array) + threadIdx.x / LANES % SIBLINGS); }
  DEVICE void load(Array array, u32 step) { UNROLL for (int i = 0; i < LOADS; i++) loaded[i] = load_matrix(offset_pointer(array, step, SIBLINGS * N * sizeof(T)) + i * SIBLINGS); }
  DEVICE T operator[](int i) const { return loaded[i / AT_ONCE][i % AT_ONCE]; }
};

DEVICE Sum to_sum(Bits bits) { return widen(__builtin_bit_cast(Element, bits)); }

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
    const u32 column = has_column(p) ? first_column() : 0;
    b = reinterpret_cast<const Row*>(p.call.b + column * column_stride(p.b_column_stride));
    b = keep_in_register(RELATIVE ? row(b, base) : b);
  }

  // Loads row k of B and returns true, unless k is padding.
  DEVICE bool operator()(Row (&into)[VECTORS], u32 k) const {
    const Row* from = row(b, k);
    if (k != PADDING) UNROLL for (int v = 0; v < VECTORS; v++) into[v] = ldg(from + v * LANES);
    return k != PADDING;
  }
};

// Adds each product of this thread to `sums`, and calls `at_mark` after those that are marked.
// The next step's columns are loaded while this step's values and rows of B are on their way.
template <int LOAD, bool MARKED, class AtMark> DEVICE void walk(const Params& p, const Part& part, u32 pass, u32 worker, Sums& sums, AtMark at_mark) {
  const u32 group = thread_index(pass) / SIBLINGS;
  const u32 fetched[] = {part.offsets.fetch(group), part.offsets.fetch(group + 1), RELATIVE ? part.extra.fetch(worker) : 0};
  u32 step = part.offsets.value(group, fetched[0]);
  const u32 end = part.offsets.value(group + 1, fetched[1]);
  if (step == end) return;

  Items<Index, LOAD> columns;
  Items<Bits, LOAD * BUNDLE> values;
  Items<u8, 1> marks;
  const auto my_columns = columns.for_this_thread(part.columns);
  columns.load(my_columns, step);
  const auto my_values = values.for_this_thread(part.values);
  const auto my_marks = marks.for_this_thread(part.marks);
  const Gather gather(p, RELATIVE ? part.extra.value(worker, fetched[2]) : 0);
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
          const Sum more = sum + to_sum(value) * to_sum(rows[i][n / VECTOR][n % VECTOR]);
          sum = (BUNDLE > 1 ? value != ABSENT : real[i]) ? more : sum;
        }
      }
      if (MARKED && marks[0] >> i & 1) at_mark();
    }
  } while (step != end);
}
