// One-line wrappers for the PTX instructions and intrinsics that the kernels use. All inline PTX lives here. The
// emulator compiles the same kernels against ../emulated/device.cuh, which gives each name the same meaning.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#include "../common/types.cuh"

// ---- Numbers

DEVICE float widen(f16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(float x) { return x; }
DEVICE double widen(double x) { return x; }

// Converts x to the type of y, rounding to nearest.
DEVICE void narrow(f16& y, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }
#if __CUDA_ARCH__ >= 800
DEVICE void narrow(bf16& y, float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }
#else
DEVICE void narrow(bf16& y, float x) {
  const u32 bits = __float_as_uint(x);
  y.bits = x != x ? 0x7fff : (bits + (bits >> 16 & 1) + 0x7fff) >> 16;
}
#endif
DEVICE void narrow(float& y, float x) { y = x; }
DEVICE void narrow(double& y, double x) { y = x; }

// Returns the lower or the upper half of x in both halves. Unlike prmt, it folds into an operand of hfma2 for free.
DEVICE u32 broadcast_half(u32 x, bool upper) { u16 low, high; asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(x)); asm("mov.b32 %0, {%1, %1};" : "=r"(x) : "h"(upper ? high : low)); return x; }
#if __CUDA_ARCH__ >= 800
// Rounds two numbers to nearest, and returns them in the halves of a word.
DEVICE u32 narrow_pair(f16, float low, float high) { u32 r; asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high)); return r; }
DEVICE u32 narrow_pair(bf16, float low, float high) { u32 r; asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high)); return r; }
// Returns a b + c in each half of the words, with one rounding. Subnormal numbers are kept.
DEVICE u32 hfma2(f16, u32 a, u32 b, u32 c) { u32 r; asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c)); return r; }
DEVICE u32 hfma2(bf16, u32 a, u32 b, u32 c) { u32 r; asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c)); return r; }
#endif
#if __CUDA_ARCH__ >= 890
// Returns the two e4m3 numbers in the lower or the upper half of x, as a pair of f16. Either half is free to choose.
DEVICE u32 cvt_f16x2_e4m3x2(u32 x, bool upper) { u16 low, high; asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(x)); asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(x) : "h"(upper ? high : low)); return x; }
// Rounds two numbers to the nearest finite e4m3, and returns them in two bytes. NaN stays NaN.
DEVICE u16 cvt_e4m3x2_f32(float low, float high) { u16 r; asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(r) : "f"(low), "f"(high)); return r; }
#endif

// Returns 2^x within two units in the last place. A subnormal result becomes zero.
DEVICE float ex2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }

// Keeps a value in a register, where the compiler would otherwise recompute it at each use in a loop.
template <class T> requires(sizeof(T) == 8) DEVICE T keep_in_register(T x) { asm volatile("" : "+l"(x)); return x; }
DEVICE u32 keep_in_register(u32 x) { asm volatile("" : "+r"(x)); return x; }
DEVICE float keep_in_register(float x) { asm volatile("" : "+f"(x)); return x; }

// ---- Bits

DEVICE int popc(u32 x) { return __popc(x); }
DEVICE int clz(u32 x) { return __clz(x); }
// Each nibble of `select` picks one of the 8 bytes of b:a; with its top bit set, that byte's sign fills the result.
DEVICE u32 prmt(u32 a, u32 b, u32 select) { u32 r; asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(select)); return r; }
// Returns the bits of a where `mask` is set, and those of b elsewhere.
DEVICE u32 lop3_select(u32 a, u32 b, u32 mask) { u32 r; asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(r) : "r"(a), "r"(b), "r"(mask)); return r; }
// Returns the 32 bits of b:a that begin at bit `first` % 32.
DEVICE u32 funnelshift_r(u32 a, u32 b, u32 first) { return __funnelshift_r(a, b, first); }
// Returns c plus the dot product of the unsigned bytes of a and b.
DEVICE u32 dp4a(u32 a, u32 b, u32 c) { return __dp4a(a, b, c); }
// Returns c plus the dot product of the 16-bit halves of a with the two low, or the two high, bytes of b.
DEVICE u32 dp2a_lo(u32 a, u32 b, u32 c) { return __dp2a_lo(a, b, c); }
DEVICE u32 dp2a_hi(u32 a, u32 b, u32 c) { return __dp2a_hi(a, b, c); }

// ---- Warps and blocks. Every lane that has not returned takes part in a warp's operation.

template <class T> DEVICE T shfl(T x, int lane) { return __shfl_sync(~0u, x, lane); }
template <class T> DEVICE T shfl_up(T x, int distance) { return __shfl_up_sync(~0u, x, distance); }
template <class T> DEVICE T shfl_xor(T x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
#define ballot(...) __ballot_sync(~0u, bool(__VA_ARGS__))  // CUDA's headers keep an obsolete function of this name
// Returns x plus the x of the lane `distance` below, if there is such a lane. This is one step of a prefix sum.
DEVICE u32 shfl_up_add(u32 x, int distance) { asm volatile("{.reg .pred p; .reg .u32 y; shfl.sync.up.b32 y|p, %0, %1, 0, -1; @p add.u32 %0, %0, y;}" : "+r"(x) : "r"(distance)); return x; }
// These return the OR and, from sm_80 on, the greatest of x over a whole warp.
#if __CUDA_ARCH__ >= 800
DEVICE u32 redux_or(u32 x) { return __reduce_or_sync(~0u, x); }
DEVICE u32 redux_max(u32 x) { return __reduce_max_sync(~0u, x); }
#else
DEVICE u32 redux_or(u32 x) { UNROLL for (int mask = 1; mask < 32; mask *= 2) x |= shfl_xor(x, mask); return x; }
#endif
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_threads() { __syncthreads(); }
DEVICE bool sync_threads_or(bool vote) { return __syncthreads_or(vote); }
// Waits at a named barrier (1 to 15) for `threads` threads, which must be whole warps.
DEVICE void bar_sync(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

// ---- Global memory

// Returns the address `count` * `pitch` bytes further on, in one instruction. Plain C++ or mad.wide takes three in a
// loop.
template <class T> DEVICE const T* offset_pointer(const T* from, u32 count, u32 pitch) { const T* to; asm("{.reg .u32 low, high; mov.b64 {low, high}, %3; mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high};}" : "=l"(to) : "r"(count), "r"(pitch), "l"(from)); return to; }

template <int Bytes> struct Word;
template <> struct Word<1> { using type = u8; };
template <> struct Word<2> { using type = u16; };
template <> struct Word<4> { using type = u32; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

template <class T, class Load> DEVICE T load_words(const T* from, Load load) {
  using W = typename Word<alignof(T)>::type;
  union { T whole; W words[sizeof(T) / sizeof(W)]; } result;
  UNROLL for (int i = 0; i < int(sizeof(T) / sizeof(W)); i++) result.words[i] = load(reinterpret_cast<const W*>(from) + i);
  return result.whole;
}
// Loads data that no thread of this kernel writes, through the read-only cache.
template <class T> DEVICE T ldg(const T* from) { return load_words(from, [](auto* word) { return __ldg(word); }); }
// Loads x only if `wanted`, by a predicated instruction. The compiler neither delays it nor makes it wait for another.
DEVICE void ldg_if(bool wanted, u32& x, const u32* from) { asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u32 %0, [%1];}" : "+r"(x) : "l"(from), "r"(u32(wanted))); }
DEVICE void ldg_if(bool wanted, float& x, const float* from) { asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.f32 %0, [%1];}" : "+f"(x) : "l"(from), "r"(u32(wanted))); }
DEVICE void ldg_if(bool wanted, double& x, const double* from) { asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.f64 %0, [%1];}" : "+d"(x) : "l"(from), "r"(u32(wanted))); }
// Loads read-only data that is used once, and should be evicted first.
template <class T> DEVICE T ldcs(const T* from) { return load_words(from, [](auto* word) { return __ldcs(word); }); }
// Loads as ldg does, or as ldcs does if `Once`. From sm_80 on, a miss fetches the aligned 256 bytes around it into L2.
template <bool Once, class T> DEVICE T ldg_l2_256(const T* from) {
  return load_words(from, []<class W>(const W* word) {
#if __CUDA_ARCH__ >= 800
#define LOAD_L2_256(type, to, ...) if constexpr (Once) asm("ld.global.cs.L2::256B." type " " to ";" : __VA_ARGS__ : "l"(word)); else asm("ld.global.nc.L2::256B." type " " to ";" : __VA_ARGS__ : "l"(word))
    W x;
    if constexpr (sizeof(W) == 16) { LOAD_L2_256("v4.u32", "{%0, %1, %2, %3}, [%4]", "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)); return x; }
    if constexpr (sizeof(W) == 8) { LOAD_L2_256("v2.u32", "{%0, %1}, [%2]", "=r"(x.x), "=r"(x.y)); return x; }
    if constexpr (sizeof(W) == 4) { LOAD_L2_256("u32", "%0, [%1]", "=r"(x)); return x; }
#undef LOAD_L2_256
#endif
    return Once ? __ldcs(word) : __ldg(word);
  });
}
// Loads from L2, bypassing L1, for data that another block or an overlapping kernel wrote.
template <class T> DEVICE T ldcg(const T* from) { return load_words(from, [](auto* word) { return __ldcg(word); }); }
// Stores data that this kernel does not read, and that should be evicted first.
template <class T> DEVICE void stcs(T* to, const T& x) {
  using W = typename Word<alignof(T)>::type;
  const auto words = bit_cast<Vector<W, sizeof(T) / sizeof(W)>>(x);
  UNROLL for (int i = 0; i < int(sizeof(T) / sizeof(W)); i++) __stcs(reinterpret_cast<W*>(to) + i, words[i]);
}

// Counts one of `expected` arrivals at a semaphore, and returns whether it was the last, which resets it to zero. The
// last thread to arrive sees everything that the others wrote or saw before they arrived.
DEVICE bool arrive_last(u32* counter, u32 expected) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(expected - 1) : "memory");
  return before == expected - 1;
}

// Reads a semaphore. This thread then sees all that the threads which it counts wrote or saw before they arrived.
DEVICE u32 ld_acquire(const u32* counter) { u32 x; asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(x) : "l"(counter) : "memory"); return x; }
// Counts an arrival as arrive_last does, and returns the number of earlier ones. It orders no other memory access.
DEVICE u32 atom_inc_relaxed(u32* counter, u32 expected) { u32 before; asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(expected - 1) : "memory"); return before; }
// These access words that one block writes while another polls them. Each word arrives whole, but in no fixed order.
DEVICE void st_relaxed(Vector<float, 4>* to, const Vector<float, 4>& x) { asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]) : "memory"); }
DEVICE Vector<float, 4> ld_relaxed(const Vector<float, 4>* from) { Vector<float, 4> x; asm volatile("ld.relaxed.gpu.global.v4.f32 {%0,%1,%2,%3}, [%4];" : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3]) : "l"(from) : "memory"); return x; }
// Counts the iterations of a spin wait, and fails the kernel after some seconds, so that it cannot hang. It fails by a
// store to address 0, because after a trap in a loop ptxas would assume that the warp has diverged.
DEVICE void count_poll(u32& polls) { asm volatile("{.reg .pred p; add.u32 %0, %0, 1; setp.eq.u32 p, %0, 0x2000000; @p st.global.u32 [%1], %0;}" : "+r"(polls) : "l"(0ull)); }

// ---- Shared memory: one dynamic buffer, reached by pointer or by 32-bit address

DEVICE u8* shared_memory() { extern __shared__ __align__(1024) u8 buffer[]; return buffer; }
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
template <class T> DEVICE T& shared_at(u32 address) { return *static_cast<T*>(__cvta_shared_to_generic(address)); }
// Use this for scattered stores. Through shared_at, nvcc 13.0 can take for ever to compile them.
DEVICE void st_shared(u32 address, u16 x) { asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(x) : "memory"); }
// Stores x only if `wanted`, by a predicated instruction, which the compiler neither drops nor turns into a branch.
DEVICE void st_shared_if(bool wanted, u32 address, u32 x) { asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.volatile.shared.u32 [%0], %1;}" ::"r"(address), "r"(x), "r"(u32(wanted)) : "memory"); }

#if __CUDA_ARCH__ >= 800

// ---- Asynchronous copies of 16 bytes. Only `bytes` of them are read; the rest become zero.

DEVICE void cp_async(u32 to, const void* from, u32 bytes = 16) { asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory"); }
// This copy stays in L1, for bytes that other warps need too. Unless `wanted`, it reads nothing and writes zeros.
DEVICE void cp_async_ca(u32 to, const void* from, bool wanted) { asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], 16, skip;}" ::"r"(to), "l"(from), "r"(u32(wanted)) : "memory"); }
DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> DEVICE void cp_async_wait_group() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

// ---- mbarriers: 8 bytes each in shared memory, with phases whose parity alternates between 0 and 1

DEVICE void mbarrier_init(u32 barrier, u32 arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory"); }
DEVICE void mbarrier_arrive(u32 barrier) { asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier) : "memory"); }
// Arrives once this thread's earlier cp_async calls have landed.
DEVICE void cp_async_mbarrier_arrive(u32 barrier) { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory"); }
// Returns once the phase of this parity is complete. On a new barrier, parity 1 counts as complete.
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(barrier), "r"(parity) : "memory");
#else
  asm volatile("{.reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(barrier), "r"(parity) : "memory");
#endif
}

// ---- Tensor cores. The first argument names the element type.

// Loads four 8x8 matrices of 16-bit items. Lane 8 i + r gives the address of row r of matrix i.
DEVICE void ldmatrix_x4(u32 (&m)[4], u32 row) { asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory"); }
DEVICE void ldmatrix_x4_trans(u32 (&m)[4], u32 row) { asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory"); }
// Transposes an 8x8 matrix of 16-bit items, of which lane 4 r + t holds items 2 t and 2 t + 1 of row r.
DEVICE u32 movmatrix_trans(u32 m) { asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m)); return m; }

// Since CUDA 12.5, a kernel can promise that each pair of columns is in rising order. Some GPUs are slow without that.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 5
#define MMA_SPARSE "mma.sp"
#else
#define MMA_SPARSE "mma.sp::ordered_metadata"
#endif

// mma computes c (16x8) += a (16x16) b (16x8). mma_sp does the same with a 2:4-sparse `a` of 16x32. In each group of
// four lanes, lanes 2 Pair and 2 Pair + 1 supply the metadata, which names the kept columns.
#define DEFINE_MMA(Element)                                                                                          \
  DEVICE void mma(Element, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {                                       \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." #Element "." #Element ".f32 "                                       \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                                      \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                             \
  }                                                                                                                  \
  template <int Pair> DEVICE void mma_sp(Element, float (&c)[4], const u32 (&a)[4], const u32 (&b)[4], u32 metadata) { \
    asm(MMA_SPARSE ".sync.aligned.m16n8k32.row.col.f32." #Element "." #Element ".f32 "                               \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9,%10,%11}, {%0,%1,%2,%3}, %12, %13;"                                    \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(metadata), "n"(Pair)); \
  }
DEFINE_MMA(f16)
DEFINE_MMA(bf16)
#undef DEFINE_MMA
#undef MMA_SPARSE

#endif
#if __CUDA_ARCH__ >= 900

// ---- Bulk copies, in multiples of 16 bytes, which report their bytes to a barrier

// Returns true in one lane. Under this condition, ptxas needs no loop to issue a bulk copy.
DEVICE bool elect_one() { u32 chosen; asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(chosen)); return chosen; }
// Arrives, and keeps the phase open until bulk copies have brought `bytes` more.
DEVICE void mbarrier_arrive_expect_tx(u32 barrier, u32 bytes) { asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory"); }
// These are policies for L2. Data that is read once should be the first to leave.
DEVICE u64 evict_normal() { u64 policy; asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy)); return policy; }
DEVICE u64 evict_first() { u64 policy; asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy)); return policy; }
DEVICE void cp_async_bulk(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy = evict_first()) { asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory"); }
DEVICE void cp_async_bulk_prefetch_l2(const void* from, u32 bytes) { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes)); }
// Makes this thread's ordinary writes to shared memory visible to bulk copies and to wgmma.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Tensor copies. A tensor map describes a 2-D array, and a box of it that one copy brings under the 128-byte
// swizzle. x counts elements along a line of the array, and y counts lines. What lies outside the array reads as zero.

DEVICE void prefetch_tensormap(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
DEVICE void cp_async_bulk_tensor(u32 to, const TensorMap& map, u32 x, u32 y, u32 barrier) { asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(barrier) : "memory"); }
// Copies the box into each block of the cluster whose bit is set in `ranks`, and reports to that block's own barrier.
DEVICE void cp_async_bulk_tensor_multicast(u32 to, const TensorMap& map, u32 x, u32 y, u32 barrier, u16 ranks) { asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"(ranks) : "memory"); }

// Stores four 8x8 matrices of 16-bit items. Lane 8 i + r gives the address of row r of matrix i.
DEVICE void stmatrix_x4(u32 row, const u32 (&m)[4]) { asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory"); }
DEVICE void stmatrix_x4_trans(u32 row, const u32 (&m)[4]) { asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory"); }

#if __CUDA_ARCH__ == 900
#include "wgmma.cuh"
#endif

// ---- Clusters

// Makes this thread's new mbarriers visible to the other blocks, once they have all passed a cluster_sync.
DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
// Arrives at the barrier that has this address in the block of that rank.
DEVICE void mbarrier_arrive_cluster(u32 barrier, u32 rank) { asm volatile("{.reg .u32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(barrier), "r"(rank) : "memory"); }
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }
// Keeps a block's shared memory alive until the others have read it. It orders no memory access, so it is cheaper.
DEVICE void cluster_sync_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }
DEVICE Vector<float, 4> ld_shared_cluster(u32 address, u32 rank) { Vector<float, 4> x; asm volatile("{.reg .u32 there; mapa.shared::cluster.u32 there, %4, %5; ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [there];}" : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3]) : "r"(address), "r"(rank)); return x; }

// ---- Dependent launch

DEVICE void griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void griddepcontrol_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

#endif
