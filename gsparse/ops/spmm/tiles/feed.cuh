// ---- A's tiles: each warp streams its own, through a ring of slots in shared memory.
// A slot is whole lines of 128 bytes. A tile keeps the place within a line that it has in memory, for the copy engine
// is slower if it has to shift the data. The slots' barriers lie elsewhere, and last as long as the kernel.

class Feed {
  struct Slot { u32 lines, barrier; };

  // A load of each tile's offset queues behind the tiles, so a warp loads 32 at once, a lane each. Only tile_delta is
  // faster without: its tiles are small, and it has no cycles of shared memory to spare for the shuffle.
  static constexpr bool BATCHED = !FIXED_TILE_BYTES && !WORKSPACE_BYTES;

  const Params& p;
  const Slot first_slot;
  Slot oldest;
  u32 parity = 0;
  u32 places;     // a nibble for each tile in the ring, oldest first: where in its slot it begins, in units of 16 bytes
  u32 next, end;  // the tiles not yet asked for
  u32 from, to;   // where the first of them lies in memory, in units of 16 bytes
  u32 ends;       // lane i: where the tile ends that is i modulo 32
  u32 known;      // the tile at which those run out

  DEVICE u32 offset(u32 tile) const { return FIXED_TILE_BYTES ? tile * (FIXED_TILE_BYTES / 16) : ldg(p.offsets + tile); }
  DEVICE void load_ends() { ends = offset(min(next + (threadIdx.x - next) % 32 + 1, end)), known = next + 32; }
  DEVICE void look_up_next() { to = BATCHED ? shfl(ends, next % 32) : offset(min(next + 1, end)); }
  DEVICE bool is_last(Slot slot) const { return slot.barrier == first_slot.barrier + 8 * (p.stages - 1); }
  DEVICE Slot after(Slot slot) const { return is_last(slot) ? first_slot : Slot{slot.lines + p.slot_bytes, slot.barrier + 8}; }

  DEVICE void request(Slot slot) const {
    const u32 into = slot.lines + from % 8 * 16;
#if BULK
    if (!elect_one()) return;
    mbarrier_arrive_expect_tx(slot.barrier, (to - from) * 16);
    cp_async_bulk(into, p.tiles + from, (to - from) * 16, slot.barrier);
#else
    for (u32 i = threadIdx.x % 32; i < to - from; i += 32) cp_async(into + 16 * i, p.tiles + from + i);
    cp_async_mbarrier_arrive(slot.barrier);
#endif
  }

  // Asks for the next tile, if there is one. It will have `older` tiles before it in the ring.
  DEVICE void ask(Slot slot, u32 older) {
    if (next < end) request(slot);
    places |= from % 8 << 4 * older;
    from = to, next++;
    if (BATCHED && next == known) load_ends();
  }

 public:
  // The warps' rings lie one after the other, and so do their barriers.
  DEVICE Feed(const Params& p, u32 rings, u32 barriers)
      : p(p), first_slot{shfl(rings + threadIdx.x / 32 * p.stages * p.slot_bytes, 0), shfl(barriers + threadIdx.x / 32 * p.stages * 8, 0)}, oldest(first_slot) {}

  // Begins to look up `count` consecutive tiles, once all earlier ones have been waited for.
  DEVICE void aim(u32 first, u32 count) {
    next = first, end = first + count, places = 0, from = offset(first);
    if (BATCHED) load_ends();
    else look_up_next();
  }

  DEVICE void set_up_barriers() const {
    if (threadIdx.x % 32 == 0) NO_UNROLL for (u32 i = 0; i < p.stages; i++) mbarrier_init(first_slot.barrier + 8 * i, BULK ? 1 : 32);
#if BULK
    fence_proxy_async();
#endif
    __syncwarp();
  }

  // The first tile goes ahead of the others, so that every warp's first tile and B do not queue behind them.
  DEVICE void start() {
    if (BATCHED) look_up_next();
    ask(oldest, 0);
    look_up_next();
  }

  DEVICE void fill() {
    Slot slot = oldest;
    NO_UNROLL for (u32 older = 1; older < p.stages; older++) {
      if (older > 1) look_up_next();
      ask(slot = after(slot), older);
    }
  }

  // The address of the oldest tile, once it has landed.
  DEVICE u32 wait() {
    look_up_next();
    mbarrier_wait(oldest.barrier, parity);
    return oldest.lines + places % 16 * 16;
  }

  // Gives that tile's slot to the next one.
  DEVICE void refill() {
    __syncwarp();
    places >>= 4;
    ask(oldest, p.stages - 1);
    parity ^= is_last(oldest), oldest = after(oldest);
  }
};
