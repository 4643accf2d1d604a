// The part of CUDA C++ that kernels use directly: qualifiers, built-in variables, vector types, arithmetic and atomics.
#pragma once

#include "machine.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) alignas(bytes)

// This macro stands between `extern "C" void` and `entry`. It ends that declaration, records the bound, and begins
// another.
#define __launch_bounds__(threads, ...) unused(); constexpr u32 launch_bound(int) { return threads; } extern "C" void
constexpr u32 launch_bound(...) { return 1024; }

static constexpr const uint3& threadIdx = emulator::position.thread;
static constexpr const uint3& blockIdx = emulator::position.block;
static constexpr const uint3& blockDim = emulator::position.block_size;
static constexpr const uint3& gridDim = emulator::position.grid_size;

using size_t = decltype(sizeof(0));

#define DEFINE_VECTORS(name, T)                                                        \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                   \
  struct alignas(16) name##4 { T x, y, z, w; };                                        \
  DEVICE name##2 make_##name##2(T x, T y) { return {x, y}; }                           \
  DEVICE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
DEFINE_VECTORS(int, int)
DEFINE_VECTORS(uint, u32)
DEFINE_VECTORS(float, float)
DEFINE_VECTORS(double, double)
#undef DEFINE_VECTORS

// These are overloads, as in CUDA, so that a call which nvcc finds ambiguous is refused here too.
#define DEFINE_MIN_MAX(Result, A, B)                                                   \
  DEVICE Result min(A a, B b) { const Result x = a, y = b; return x < y ? x : y; }     \
  DEVICE Result max(A a, B b) { const Result x = a, y = b; return x > y ? x : y; }
#define DEFINE_FOR_WIDTH(T)                                                            \
  DEFINE_MIN_MAX(T, T, T)                                                              \
  DEFINE_MIN_MAX(unsigned T, unsigned T, unsigned T)                                   \
  DEFINE_MIN_MAX(unsigned T, T, unsigned T)                                            \
  DEFINE_MIN_MAX(unsigned T, unsigned T, T)
DEFINE_FOR_WIDTH(int)
DEFINE_FOR_WIDTH(long)
DEFINE_FOR_WIDTH(long long)
#undef DEFINE_FOR_WIDTH
#undef DEFINE_MIN_MAX

DEVICE float min(float a, float b) { return __builtin_fminf(a, b); }
DEVICE float max(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE double min(double a, double b) { return __builtin_fmin(a, b); }
DEVICE double max(double a, double b) { return __builtin_fmax(a, b); }

DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

DEVICE float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }

// Threads run one at a time, so plain accesses are atomic.
template <class T> DEVICE T atomicAdd(T* to, T x) {
  const T before = *to;
  *to += x;
  return before;
}
// In global memory, a GPU's atomic flushes subnormal floats to zero, before it adds and after.
DEVICE float atomicAdd(float* to, float x) {
  const bool flushes = u64(to) - u64(emulator::shared.begin) >= emulator::shared.bytes;
  const auto flushed = [&](float y) { return flushes && max(y, -y) < 0x1p-126f ? y * 0 : y; };
  const float before = *to;
  *to = flushed(flushed(before) + flushed(x));
  return before;
}
DEVICE u32 atomicOr(u32* to, u32 x) {
  const u32 before = *to;
  *to |= x;
  return before;
}
DEVICE u32 atomicCAS(u32* to, u32 expected, u32 x) {
  const u32 before = *to;
  if (before == expected) *to = x;
  return before;
}
