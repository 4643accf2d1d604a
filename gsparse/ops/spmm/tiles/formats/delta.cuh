// ---- tile_delta: lists of values, each with its distance from the one before.
//
// Think of the tile as dense and swizzled. Lane i owns bank i of it, one word of each row, so the lanes' accesses never
// conflict. A lane's values come in groups of six, padded in front with zeros. A tile is a byte for each lane that counts
// its groups, then the groups, round by round: every lane's first, then every second one, and so on.

struct alignas(16) Group {
  u32 values[3];
  u32 places;  // nibbles 0, 2, 4, 1, 3, 5: how many rows further on each value lies. Bits 24 to 29: in which half of the word

  DEVICE u16 value(int i) const { return values[i / 2] >> i % 2 * 16; }

  // The address of value i's word, for i = 0 to 5 in turn. Byte-wise dot products add up the distances.
  DEVICE u32 advance(u32& word, int i) const {
    const u32 mine = dp4a(places >> i / 3 * 4 & 0x0f0f0f, 0x808080 >> 8 * (2 - i % 3), word);
    if (i % 3 == 2) word = mine;
    return mine;
  }

  // The product leaves two of the six bits at the bottom of each byte.
  DEVICE u32 half_of(u32 word, int i) const { return dp4a((places >> 24) * 0x1041 >> i % 2 & 0x010101, 2 << i / 2 * 8, word); }
};

class Lists {
  const u32 lane = held(threadIdx.x % 32), lanes_below = held((1u << lane) - 1);
  Group early[ROUNDS] = {};  // as a local that only some lanes set, it would hold its registers throughout the kernel

 public:
  // Calls `use` with each of this lane's groups, and with its round, or ROUNDS for all later ones. Most tiles need
  // only those first rounds, which are loaded together. Returns the number of groups.
  template <class Use> DEVICE u32 walk(u32 tile, Use use) {
    const u32 rounds = shared_at<u8>(tile + lane);
    u32 groups = tile + 32;
    auto locate = [&](u32 round) {
      const u32 takers = ballot(round < rounds), mine = groups + 16 * popc(takers & lanes_below);
      groups += 16 * popc(takers);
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
    __syncwarp();
  }
};
