// ---- The values are scattered into the warp's dense tile in shared memory, which is then multiplied

class Decoder {
  Lists lists;
  const u32 my_bank;
  const DenseTile dense;
  u32 written[ROUNDS + 1][6] = {};

 public:
  DEVICE explicit Decoder(u32 workspace) : my_bank(held(workspace + threadIdx.x % 32 * 4)), dense(workspace) { lists.clear(my_bank); }
  DEVICE void finish(Sums&) const {}

  template <class AwaitB> DEVICE void multiply(Feed& feed, Sums& sums, AwaitB await_b) {
    u32 word = my_bank;
    const u32 rounds = lists.walk(feed.wait(), [&](const Group& group, int round) {
      UNROLL for (int i = 0; i < 6; i++) st_shared(written[round][i] = group.half_of(group.advance(word, i), i), group.value(i));
    });
    feed.refill();
    dense.multiply(await_b(), sums);

    // Clearing the tile takes 64 cycles of shared memory, and taking back a round six.
    if (ballot(rounds > UNDONE_ROUNDS)) return lists.clear(my_bank);
    UNROLL for (int round = 0; round != UNDONE_ROUNDS; round++) if (round < rounds) {
      UNROLL for (int i = 0; i < 6; i++) st_shared(written[round][i], 0);
    }
  }
};
