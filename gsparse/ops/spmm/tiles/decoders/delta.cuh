// ---- tile_delta: lists of values, each with its distance from the one before.
//
// Think of the tile as dense and swizzled. Lane i owns bank i of it, one word of each row, so the lanes' accesses never
// conflict. A lane's values come in groups of six, padded in front with zeros. A tile is a byte for each lane that counts
// its groups, then the groups, round by round: every lane's first, then every second one, and so on.

struct alignas(16) Group {
  u32 values[3];
  // Nibbles 0, 2, 4, 1, 3, 5 say how many rows further on each value lies, and bits 24 to 29 in which half of the word.
  u32 places;

  DEVICE u16 value(int i) const { return values[i / 2] >> i % 2 * 16; }

  // Returns the address of value i's word. Call it for i = 0 to 5 in turn; dp4a adds up the distances.
  DEVICE u32 advance(u32& word, int i) const {
    const u32 mine = dp4a(places >> i / 3 * 4 & 0x0f0f0f, 0x808080 >> 8 * (2 - i % 3), word);
    if (i % 3 == 2) word = mine;
    return mine;
  }

  // Returns the address of value i within its word. The product leaves two of the six bits at the bottom of each byte.
  DEVICE u32 half_of(u32 word, int i) const { return dp4a((places >> 24) * 0x1041 >> i % 2 & 0x010101, 2 << i / 2 * 8, word); }
};

class GroupReader {
  const u32 lane = keep_by_shfl(threadIdx.x % 32), lanes_below = keep_by_shfl((1u << lane) - 1);
  // As a local that only some lanes set, this would hold its registers throughout the kernel.
  Group early[ROUNDS] = {};

 public:
  // Calls `use` with each of this lane's groups, and with its round, or ROUNDS for all later ones. Most tiles need
  // only those first rounds, which are loaded together. Returns the number of groups.
  template <class Use> DEVICE u32 walk(u32 tile, Use use) {
    const u32 rounds = shared_at<u8>(tile + lane);
    u32 groups = tile + 32;
    auto locate = [&](u32 round) {
      const u32 active_lanes = ballot(round < rounds), mine = groups + 16 * popc(active_lanes & lanes_below);
      groups += 16 * popc(active_lanes);
      return mine;
    };
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      const u32 address = locate(round);
      if (round < rounds) early[round] = shared_at<Group>(address);
    }
    UNROLL for (int round = 0; round < ROUNDS; round++) if (round < rounds) use(early[round], round);
    NO_UNROLL for (u32 round = ROUNDS; ballot(round < rounds); round++) {
      const u32 address = locate(round);
      if (round < rounds) use(Group(shared_at<Group>(address)), ROUNDS);
    }
    return rounds;
  }

  DEVICE void clear(u32 my_bank) const {
    UNROLL for (int i = 0; i < 16; i++) shared_at<uint4>(my_bank + 12 * lane + 512 * i) = {};
    sync_warp();
  }
};

{% if vector %}
// ---- One column needs no dense tile and no tensor cores. Each lane adds its products to a sum of its own for each row,
// which lies where its word of the dense tile would. That takes about half the cycles of shared memory.

class Decoder {
  GroupReader reader;
  const u32 workspace, my_bank;

  // nvcc 13.0 never finishes compiling these accesses if it can see where their addresses come from.
  static DEVICE float& sum_at(u32 address) { return shared_at<float>(keep_in_register(address)); }

 public:
  DEVICE explicit Decoder(u32 workspace) : workspace(workspace), my_bank(keep_by_shfl(workspace + threadIdx.x % 32 * 4)) { reader.clear(my_bank); }

  template <class WaitForB> DEVICE void multiply(TileLoader& loader, Sums&, WaitForB wait_for_b) {
    const u32 x = wait_for_b() - BFragments::lane_offset() + my_bank % 128;
    u32 word = my_bank;
    reader.walk(loader.wait(), [&](const Group& group, int) {
      u32 rows[6];
      Element factors[6];
      float before[6], sum = 0;
      UNROLL for (int i = 0; i < 6; i++) {
        rows[i] = group.advance(word, i);
        factors[i] = shared_at<Element>(group.half_of(x ^ (rows[i] >> 3 & 0x70), i));  // the row undoes the swizzle
      }
      // The six sums are loaded together, so one that two values share is handed on in a register.
      UNROLL for (int i = 0; i < 6; i++) before[i] = sum_at(rows[i]);
      UNROLL for (int i = 0; i < 6; i++) {
        sum = fmaf(widen(Element{group.value(i)}), widen(factors[i]), i && rows[i] == rows[i - 1] ? sum : before[i]);
        sum_at(rows[i]) = sum;
      }
    });
    loader.release();
  }

  // Four lanes add up each row, and leave it where mma would have.
  DEVICE void finish(Sums& sums) const {
    const u32 row = threadIdx.x % 32 / 4, piece = threadIdx.x % 4 + row % 2 * 4;
    UNROLL for (int i = 0; i < 8; i++) {
      const u32 address = workspace + (8 * i + row) * 128 + 16 * piece;
      const float4 a = shared_at<float4>(address), b = shared_at<float4>(address ^ 64);
      float sum = (a.x + a.y) + (a.z + a.w) + (b.x + b.y) + (b.z + b.w);
      sum += shfl_xor(sum, 1);
      sums[i / 2][0][i % 2 * 2] = sum + shfl_xor(sum, 2);
    }
  }
};
{% else %}
// ---- The values are scattered into the warp's dense tile in shared memory, which is then multiplied

class Decoder {
  GroupReader reader;
  const u32 my_bank;
  const DenseTile dense;
  u32 written[ROUNDS + 1][6] = {};

 public:
  DEVICE explicit Decoder(u32 workspace) : my_bank(keep_by_shfl(workspace + threadIdx.x % 32 * 4)), dense(workspace) { reader.clear(my_bank); }
  DEVICE void finish(Sums&) const {}

  template <class WaitForB> DEVICE void multiply(TileLoader& loader, Sums& sums, WaitForB wait_for_b) {
    u32 word = my_bank;
    const u32 rounds = reader.walk(loader.wait(), [&](const Group& group, int round) {
      UNROLL for (int i = 0; i < 6; i++) st_shared(written[round][i] = group.half_of(group.advance(word, i), i), group.value(i));
    });
    loader.release();
    dense.multiply(wait_for_b(), sums);

    // Clearing the whole tile takes 64 cycles of shared memory, and undoing one round's writes takes six.
    if (ballot(rounds > UNDONE_ROUNDS)) return reader.clear(my_bank);
    UNROLL for (int round = 0; round != UNDONE_ROUNDS; round++) if (round < rounds) {
      UNROLL for (int i = 0; i < 6; i++) st_shared(written[round][i], 0);
    }
  }
};
{% endif %}
