// A stack and the registers to resume it with.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include "../machine.h"

namespace emulator {

constexpr u64 guard_bytes = 1 << 16;  // a multiple of every page size

// Maps fresh memory between two guard regions, which trap when they are touched.
inline u8* map_guarded(u64 bytes) {
  void* mapping = mmap(nullptr, bytes + 2 * guard_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  u8* inside = static_cast<u8*>(mapping) + guard_bytes;
  if (mapping == MAP_FAILED || mprotect(inside, bytes, PROT_READ | PROT_WRITE)) fault("out of memory");
  return inside;
}

// swapcontext makes a system call at every switch, so a context only starts a fiber; g++'s own setjmp does the rest.
class Fiber {
 public:
  // Pauses this fiber, which is the running one, and resumes `next`, or starts it at `main`.
  [[gnu::noipa]] void switch_to(Fiber& next, void (*main)()) {
    paused = true;
    if (__builtin_setjmp(registers)) return;
    if (next.paused) next.resume();
    next.start(main);
  }

  // g++ forbids this jump in the function that holds the setjmp, so it must never be inlined.
  [[noreturn, gnu::noipa]] void resume() { __builtin_longjmp(registers, 1); }

  // Forgets where it was paused, so that it starts afresh.
  void abandon() { paused = false; }

 private:
  static constexpr u64 stack_bytes = 1 << 18;

  [[gnu::noinline]] void start(void (*main)()) {
    static ucontext_t context;
    static u32 starts;
    if (!stack) stack = map_guarded(stack_bytes);
    getcontext(&context);
    // Tops at the same offset of their pages would all compete for the same few cache sets.
    context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = stack_bytes - starts++ % 64 * 576};
    makecontext(&context, main, 0);
    setcontext(&context);
  }

  void* registers[5];
  u8* stack = nullptr;
  bool paused = false;
};

}  // namespace emulator
