// ---- A thread's walk through its slots, which lie as [step][load][sibling], so that a warp's loads coalesce

constexpr u32 PADDING = Index(~0u);
constexpr Bits ABSENT = Bits(~0ull);  // the value of a bundle's row that lacks the column

template <class T> DEVICE T load_matrix(const T* from) { return STREAM_A ? load_once(from) : load_constant(from); }

// N items that stay in the words they were loaded as: taking narrow items apart early would wait for the load.
template <class T, int N> struct Packed {
  Vector<T, N> items;
  DEVICE T operator[](int i) const { return items[i]; }
};
template <class T, int N> requires(sizeof(T) < 4 && N * sizeof(T) >= 4) struct Packed<T, N> {
  Vector<u32, N * sizeof(T) / 4> words;
  DEVICE T operator[](int i) const { return words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8; }
};

// Reads N items of a thread for each step.
template <class T, int N> class Reader {
  static constexpr int AT_ONCE = N * sizeof(T) < 16 ? N : 16 / sizeof(T), LOADS = N / AT_ONCE;
  const Packed<T, AT_ONCE>* next;

 public:
  struct Items {
    Packed<T, AT_ONCE> loaded[LOADS];
    DEVICE T operator[](int i) const { return loaded[i / AT_ONCE][i % AT_ONCE]; }
  };

  DEVICE Reader(const Params& p, u32 array, u32 step) : next(p.array<Packed<T, AT_ONCE>>(array) + u64(step) * (LOADS * SIBLINGS) + threadIdx.x / LANES % SIBLINGS) {}

  DEVICE Items read() {
    Items items;
    UNROLL for (int i = 0; i < LOADS; i++, next += SIBLINGS) items.loaded[i] = load_matrix(next);
    return items;
  }
};

DEVICE Sum as_sum(Bits bits) { return widen(__builtin_bit_cast(Element, bits)); }
DEVICE const Element* b_at(const Params& p, u32 column) { return p.call.b + column * (VECTOR > 1 ? 1 : p.b_column_stride); }

// Shared memory serves 32 scattered words a cycle; L1 serves only a few lines.
DEVICE void stage_panel(const Params& p) {
  constexpr u32 PER_ROW = PANEL / VECTOR, BATCH = 32 / sizeof(Elements) < 8 ? 4 : 8;
  const u32 column = my_panel() * PANEL + threadIdx.x % PER_ROW * VECTOR, count = p.depth * PER_ROW;
  const u8* b = reinterpret_cast<const u8*>(b_at(p, column < p.columns ? column : 0));
  for (u32 first = threadIdx.x; first < count; first += BATCH * blockDim.x) {
    Packed<Bits, VECTOR> loaded[BATCH], *panel = reinterpret_cast<Packed<Bits, VECTOR>*>(shared_memory());
    UNROLL for (u32 i = 0; i < BATCH; i++) loaded[i] = load_constant(reinterpret_cast<const Packed<Bits, VECTOR>*>(b + u64(min(first + i * blockDim.x, count - 1) / PER_ROW) * p.b_pitch));
    UNROLL for (u32 i = 0; i < BATCH; i++) if (first + i * blockDim.x < count) panel[first + i * blockDim.x] = loaded[i];
  }
  sync_block();
}

// This lane's columns of the rows of B from `base` on. Lanes past B's last column read its first, and their sums are dropped.
class Gather {
  using Row = Packed<Bits, VECTOR>;
  const u8* b;
  Pitch pitch;

 public:
  DEVICE Gather(const Params& p, u32 base) {
    if constexpr (STAGED) {
      pitch = PANEL * sizeof(Element), b = shared_memory() + base * u32(pitch) + threadIdx.x % LANES * sizeof(Row);
    } else {
      pitch = pinned(p.b_pitch), b = pinned(reinterpret_cast<const u8*>(b_at(p, my_column() < p.columns ? my_column() : 0)) + u64(base) * pitch);
    }
  }

  DEVICE Row operator()(u32 k, int vector) const {
    if constexpr (STAGED) return reinterpret_cast<const Row*>(b + k * u32(pitch))[vector * LANES];
    else return load_constant(reinterpret_cast<const Row*>(b + u64(k) * pitch) + vector * LANES);
  }
};

// Adds each product of this thread to `sums`, and calls `at_mark` after those that are marked.
// The next step's columns are loaded while this step's values and rows of B are on their way.
template <int LOAD, bool MARKED, class AtMark> DEVICE void walk(const Params& p, const Part& part, u32 pass, u32 seat, Sums& sums, AtMark at_mark) {
  const u32 group = my_thread(pass) / SIBLINGS;
  const u32 fetched[] = {part.offsets.fetch(p.data, group), part.offsets.fetch(p.data, group + 1), RELATIVE ? part.extra.fetch(p.data, seat) : 0};
  const u32 first = part.offsets.value(group, fetched[0]);
  u32 steps = part.offsets.value(group + 1, fetched[1]) - first;
  if (steps == 0) return;

  Reader<Index, LOAD> column_reader(p, part.columns, first);
  Reader<Bits, LOAD * BUNDLE> value_reader(p, part.values, first);
  Reader<u8, 1> mark_reader(p, part.marks, first);
  auto next = column_reader.read();
  const Gather gather(p, RELATIVE ? part.extra.value(seat, fetched[2]) : 0);
  NO_UNROLL do {
    const auto values = value_reader.read();
    const u32 marks = MARKED ? mark_reader.read()[0] : 0;
    Packed<Bits, VECTOR> rows[LOAD][VECTORS] = {};  // padding reads nothing, so an infinity in B stays out of other rows
    UNROLL for (int i = 0; i < LOAD; i++) {
      const u32 k = next[i];
      if (k != PADDING) UNROLL for (int v = 0; v < VECTORS; v++) rows[i][v] = gather(k, v);
    }
    if (--steps) next = column_reader.read();
    UNROLL for (int i = 0; i < LOAD; i++) {
      UNROLL for (int member = 0; member < BUNDLE; member++) {
        const Bits value = values[i * BUNDLE + member];
        if (BUNDLE > 1 && value == ABSENT) continue;
        UNROLL for (int n = 0; n < VECTORS * VECTOR; n++) sums[member * VECTORS * VECTOR + n] += as_sum(value) * as_sum(rows[i][n / VECTOR][n % VECTOR]);
      }
      if (marks >> i & 1) at_mark();
    }
  } while (steps);
}
