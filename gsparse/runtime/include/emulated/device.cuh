// The wrappers of ../cuda/device.cuh, in the same order, for g++. That file says what each one means.
#pragma once

#include "language.cuh"
#include "machine.h"

#define UNROLL
#define NO_UNROLL
#define CALLER emulator::Line line = {}

// ---- Numbers. machine.h widens the 16-bit ones.

DEVICE float widen(float x) { return x; }
DEVICE double widen(double x) { return x; }

DEVICE void narrow(f16& y, float x) { y.bits = emulator::round_to_f16(x); }
DEVICE void narrow(bf16& y, float x) {
  const u32 bits = __float_as_uint(x);
  y.bits = x != x ? 0x7fff : (bits + (bits >> 16 & 1) + 0x7fff) >> 16;
}
DEVICE void narrow(float& y, float x) { y = x; }
DEVICE void narrow(double& y, double x) { y = x; }

DEVICE u32 broadcast_half(u32 x, bool upper) { return u16(x >> 16 * upper) * 0x10001u; }
template <class Element> DEVICE u32 narrow_pair(Element, float low, float high) {
  Element halves[2];
  narrow(halves[0], low), narrow(halves[1], high);
  return halves[0].bits | u32(halves[1].bits) << 16;
}
// The result matches a GPU's whenever the sum before rounding fits fp32.
template <class Element> DEVICE u32 hfma2(Element, u32 a, u32 b, u32 c) {
  Element halves[2];
  for (int i = 0; i < 2; i++, a >>= 16, b >>= 16, c >>= 16) narrow(halves[i], double(widen(Element{u16(a)})) * widen(Element{u16(b)}) + widen(Element{u16(c)}));
  return halves[0].bits | u32(halves[1].bits) << 16;
}
#if __CUDA_ARCH__ >= 890
DEVICE u32 cvt_f16x2_e4m3x2(u32 x, bool upper) { return narrow_pair(f16{}, emulator::e4m3_values[u8(x >> 16 * upper)], emulator::e4m3_values[u8(x >> (16 * upper + 8))]); }
DEVICE u16 cvt_e4m3x2_f32(float low, float high) {
  const auto nearest = [](float x) -> u32 {
    u32 code = 0;
    for (; code < 0x7e; code++) {
      const float middle = (emulator::e4m3_values[code] + emulator::e4m3_values[code + 1]) / 2;
      if (code % 2 ? fabsf(x) < middle : fabsf(x) <= middle) break;
    }
    return x != x ? 0x7f : __float_as_uint(x) >> 31 << 7 | code;
  };
  return nearest(low) | nearest(high) << 8;
}
#endif

DEVICE float ex2(float x) { return emulator::ex2(x); }

template <class T> DEVICE T keep_in_register(T x) { return x; }

// ---- Bits

DEVICE int popc(u32 x) { return __builtin_popcount(x); }
DEVICE int clz(u32 x) { return x ? __builtin_clz(x) : 32; }
DEVICE u32 prmt(u32 a, u32 b, u32 select) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, select >>= 4) {
    const signed char byte = (u64(b) << 32 | a) >> 8 * (select & 7);
    result |= u32(u8(select & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}
DEVICE u32 lop3_select(u32 a, u32 b, u32 mask) { return (a & mask) | (b & ~mask); }
DEVICE u32 funnelshift_r(u32 a, u32 b, u32 first) { return (u64(b) << 32 | a) >> first % 32; }
DEVICE u32 dp4a(u32 a, u32 b, u32 c) {
  for (int shift = 0; shift < 32; shift += 8) c += u8(a >> shift) * u8(b >> shift);
  return c;
}
DEVICE u32 dp2a_lo(u32 a, u32 b, u32 c) { return c + u16(a) * u8(b) + (a >> 16) * u8(b >> 8); }
DEVICE u32 dp2a_hi(u32 a, u32 b, u32 c) { return dp2a_lo(a, b >> 16, c); }

// ---- Warps and blocks

template <class T> DEVICE T shfl(T x, int lane, CALLER) {
  static_assert(sizeof(T) <= 8 && !__is_class(T), "a GPU shuffles plain numbers only");
  u64 bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = emulator::shfl(bits, lane, line);
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}
template <class T> DEVICE T shfl_up(T x, int distance, CALLER) {
  const int lane = threadIdx.x % 32, source = lane - (distance & 31);
  return shfl(x, source < 0 ? lane : source, line);
}
template <class T> DEVICE T shfl_xor(T x, int mask, CALLER) { return shfl(x, threadIdx.x ^ mask, line); }
DEVICE u32 ballot(bool vote, CALLER) { return emulator::ballot(vote, line); }
DEVICE u32 shfl_up_add(u32 x, int distance, CALLER) {
  const u32 below = shfl_up(x, distance, line);
  return int(threadIdx.x % 32) >= distance ? x + below : x;
}
DEVICE u32 redux_or(u32 x, CALLER) {
  static constexpr emulator::Collective collective{"redux_or", [](void* const* lanes) {
    u32 all = 0;
    for (int i = 0; i < 32; i++) all |= lanes[i] ? *static_cast<u32*>(lanes[i]) : ~0u;  // poison from a lane that has returned
    for (int i = 0; i < 32; i++) if (lanes[i]) *static_cast<u32*>(lanes[i]) = all;
  }};
  emulator::join_warp(collective, &x, line);
  return x;
}
#if __CUDA_ARCH__ >= 800
DEVICE u32 redux_max(u32 x, CALLER) {
  for (int mask = 1; mask < 32; mask *= 2) x = max(x, shfl_xor(x, mask, line));
  return x;
}
#endif
DEVICE void sync_warp(CALLER) { emulator::sync_warp(line); }
DEVICE void sync_threads(CALLER) { emulator::sync_threads(line); }
DEVICE bool sync_threads_or(bool vote, CALLER) { return emulator::sync_threads_or(vote, line); }
DEVICE void bar_sync(int barrier, int threads, CALLER) { emulator::bar_sync(barrier, threads, line); }

// ---- Global memory

template <class T> DEVICE const T* offset_pointer(const T* from, u32 count, u32 pitch) { return reinterpret_cast<const T*>(u64(from) + u64(count) * pitch); }

template <class T> DEVICE T ldg(const T* from, CALLER) {
  const bool in_shared = u64(from) - u64(emulator::shared.begin) < emulator::shared.bytes;
  if (in_shared || u64(from) % alignof(T))
    emulator::fault("line %d: %s", line.number, in_shared ? "global load from shared memory" : "misaligned global load");
  return *from;
}
template <class T> DEVICE void ldg_if(bool wanted, T& x, const T* from, CALLER) { if (wanted) x = ldg(from, line); }
template <class T> DEVICE T ldcs(const T* from, CALLER) { return ldg(from, line); }
template <bool Once, class T> DEVICE T ldg_l2_256(const T* from, CALLER) { return ldg(from, line); }
template <class T> DEVICE T ldcg(const T* from, CALLER) { return ldg(from, line); }
template <class T> DEVICE void stcs(T* to, const T& x) { *to = x; }

DEVICE bool arrive_last(u32* counter, u32 expected) {
  const u32 before = *counter;
  *counter = before >= expected - 1 ? 0 : before + 1;
  return before == expected - 1;
}

DEVICE u32 ld_acquire(const u32* counter, CALLER) { return ldcg(counter, line); }
DEVICE u32 atom_inc_relaxed(u32* counter, u32 expected) {
  const u32 before = *counter;
  arrive_last(counter, expected);
  return before;
}
DEVICE void st_relaxed(Vector<float, 4>* to, const Vector<float, 4>& x) { *to = x; }
DEVICE Vector<float, 4> ld_relaxed(const Vector<float, 4>* from, CALLER) { return ldcg(from, line); }
// Clusters run one after the other, so what the first poll misses never comes.
DEVICE void count_poll(u32& polls, CALLER) { if (polls++) emulator::fault("line %d: waits for a word that no block has written", line.number); }

// ---- Shared memory

DEVICE u8* shared_memory() { return emulator::shared.begin; }
DEVICE u32 shared_address(const void* pointer) { return u64(pointer) - u64(shared_memory()) + emulator::first_shared_address; }
template <class T> DEVICE T& shared_at(u32 address, CALLER) { return *reinterpret_cast<T*>(emulator::checked_shared(address, sizeof(T), alignof(T), line)); }
DEVICE void st_shared(u32 address, u16 x, CALLER) { shared_at<u16>(address, line) = x; }
DEVICE void st_shared_if(bool wanted, u32 address, u32 x) { if (wanted) shared_at<u32>(address) = x; }

#if __CUDA_ARCH__ >= 800

// ---- Asynchronous copies

DEVICE void cp_async(u32 to, const void* from, u32 bytes = 16, CALLER) { emulator::cp_async(to, from, bytes, line); }
DEVICE void cp_async_ca(u32 to, const void* from, bool wanted, CALLER) { emulator::cp_async(to, from, wanted ? 16 : 0, line); }
DEVICE void cp_async_commit_group() { emulator::cp_async_commit_group(); }
template <int Pending> DEVICE void cp_async_wait_group() { emulator::cp_async_wait_group(Pending); }

// ---- Barriers in shared memory

DEVICE void mbarrier_init(u32 barrier, u32 arrivals, CALLER) { emulator::mbarrier_init(barrier, arrivals, line); }
DEVICE void mbarrier_arrive(u32 barrier, CALLER) { emulator::mbarrier_arrive(barrier, 0, line); }
DEVICE void cp_async_mbarrier_arrive(u32 barrier, CALLER) { emulator::cp_async_mbarrier_arrive(barrier, line); }
DEVICE void mbarrier_wait(u32 barrier, u32 parity, CALLER) { emulator::mbarrier_wait(barrier, parity, line); }

// ---- Tensor cores

DEVICE void ldmatrix_x4(u32 (&m)[4], u32 row, CALLER) { emulator::ldmatrix_x4(m, row, false, line); }
DEVICE void ldmatrix_x4_trans(u32 (&m)[4], u32 row, CALLER) { emulator::ldmatrix_x4(m, row, true, line); }
DEVICE u32 movmatrix_trans(u32 m, CALLER) { return emulator::movmatrix_trans(m, line); }

template <class Element> DEVICE void mma(Element, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, CALLER) {
  const u32 b[] = {b0, b1};
  emulator::mma<Element>(c, a, b, line);
}
template <int Pair, class Element> DEVICE void mma_sp(Element, float (&c)[4], const u32 (&a)[4], const u32 (&b)[4], u32 metadata, CALLER) {
  static_assert(Pair == 0 || Pair == 1);
  emulator::mma_sp<Element>(c, a, b, metadata, Pair, line);
}

#endif
#if __CUDA_ARCH__ >= 900

// ---- Bulk copies

DEVICE bool elect_one(CALLER) {
  emulator::sync_warp(line);
  return threadIdx.x % 32 == 13;  // any lane may be the one
}
DEVICE void mbarrier_arrive_expect_tx(u32 barrier, u32 bytes, CALLER) { emulator::mbarrier_arrive(barrier, bytes, line); }
// There is no cache here, so a policy has no effect.
DEVICE u64 evict_normal() { return 0; }
DEVICE u64 evict_first() { return 1; }
DEVICE void cp_async_bulk(u32 to, const void* from, u32 bytes, u32 barrier, u64 = evict_first(), CALLER) { emulator::cp_async_bulk(to, from, bytes, barrier, line); }
DEVICE void cp_async_bulk_prefetch_l2(const void* from, u32 bytes, CALLER) { emulator::cp_async_bulk_prefetch_l2(from, bytes, line); }
DEVICE void fence_proxy_async() {}

// ---- Tensor copies

DEVICE void prefetch_tensormap(const TensorMap& map, CALLER) { emulator::prefetch_tensormap(map, line); }
DEVICE void cp_async_bulk_tensor(u32 to, const TensorMap& map, u32 x, u32 y, u32 barrier, CALLER) { emulator::cp_async_bulk_tensor(to, map, x, y, barrier, line); }
DEVICE void cp_async_bulk_tensor_multicast(u32 to, const TensorMap& map, u32 x, u32 y, u32 barrier, u16 ranks, CALLER) { emulator::cp_async_bulk_tensor_multicast(to, map, x, y, barrier, ranks, line); }

DEVICE void stmatrix_x4(u32 row, const u32 (&m)[4], CALLER) { emulator::stmatrix_x4(row, m, false, line); }
DEVICE void stmatrix_x4_trans(u32 row, const u32 (&m)[4], CALLER) { emulator::stmatrix_x4(row, m, true, line); }

#if __CUDA_ARCH__ == 900
#include "wgmma.cuh"
#endif

// ---- Clusters

DEVICE void fence_mbarrier_init() {}
DEVICE void mbarrier_arrive_cluster(u32 barrier, u32 rank, CALLER) { emulator::mbarrier_arrive_cluster(barrier, rank, line); }
DEVICE void cluster_sync(CALLER) { emulator::cluster_sync(line); }
DEVICE void cluster_sync_relaxed(CALLER) { emulator::cluster_sync(line); }
DEVICE Vector<float, 4> ld_shared_cluster(u32 address, u32 rank, CALLER) {
  return *reinterpret_cast<Vector<float, 4>*>(emulator::map_to_rank(emulator::checked_shared(address, 16, 16, line), rank, line));
}

// ---- Dependent launch. Launches never overlap here.

DEVICE void griddepcontrol_wait() {}
DEVICE void griddepcontrol_launch_dependents() {}

#endif

#undef CALLER
