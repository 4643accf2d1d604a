// ---- Sums over a warp's lanes on the tensor cores. Shuffles would take a quarter of the cycles of shared memory.
//
// Two counts of at most 4, in the bytes of a half, are a tiny fp16 number that is linear in both. Added to 0.5 in fp32,
// such numbers leave the two sums in the low bytes. An mma adds over the four members of a group of lanes, or over the
// eight groups, so one finds each group's total, one adds up within the groups, and one adds the earlier groups.

// For one quad of each 16 rows m: the address of a lane's split, and of the warp's end, if the values begin at `base`.
struct Places {
  float sums[4] = {0.5f, 0.5f, 0.5f, 0.5f};

  DEVICE u32 split(int m, u32 base) const { return dp4a(__float_as_uint(sums[m / 2]), 2u << m % 2 * 8, base); }
  DEVICE u32 end(int m, u32 base) const { return dp4a(__float_as_uint(sums[2 + m / 2]), 2u << m % 2 * 8, base); }
};

class Scan {
  static constexpr u32 TIMES_1 = 0x3c003c00, TIMES_256 = 0x5c005c00;  // in both halves
  const u32 group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const u32 earlier = (2 * member < group) * 0xffff + (2 * member + 1 < group) * 0xffff0000;
  const u32 one_half = held(TIMES_1 & 0xffff << group % 2 * 16);
  const u32 up_to_member = held(member <= group / 2 ? one_half : 0), below_member = held(member < group / 2 ? one_half : 0);
  const u32 earlier_and_all[4] = {held(TIMES_1 & earlier), held(TIMES_1), held(TIMES_256 & earlier), held(TIMES_256)};

 public:
  // Byte m of `before` and `after` counts a quad's values on either side of its split.
  DEVICE void operator()(Places (&places)[2], const u32 (&before)[2], const u32 (&after)[2]) const {
    float groups[4] = {0.5f, 0.5f, 0.5f, 0.5f};
    mma(f16{}, groups, {one_half, 0, 0, one_half}, before[0] + after[0], before[1] + after[1]);
    UNROLL for (int quad = 0; quad < 2; quad++) {
      const u32 even = __float_as_uint(groups[2 * quad]), odd = __float_as_uint(groups[2 * quad + 1]);
      mma(f16{}, places[quad].sums, {before[quad], 0, after[quad], 0}, up_to_member, below_member);
      mma(f16{}, places[quad].sums, earlier_and_all, prmt(even, odd, 0x2420), prmt(even, odd, 0x2521));  // byte by byte
    }
  }
};
