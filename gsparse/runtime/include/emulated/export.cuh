// The emulator appends this file to a kernel's source. It exports the kernel to the machine.
#pragma once

#include "language.cuh"

namespace emulator {

static void run_entry(const void* bytes) {
  alignas(Params) u8 parameters[sizeof(Params)];
  __builtin_memcpy(parameters, bytes, sizeof(Params));
  entry(*reinterpret_cast<const Params*>(parameters));
}

extern "C" [[gnu::visibility("default")]] const Kernel emulated_kernel{run_entry, sizeof(Params), launch_bound(0) < 1024 ? launch_bound(0) : 1024};

// How g++ describes a place that -fsanitize checks.
struct CheckedPlace { const char* file; u32 line; };

}  // namespace emulator

// These take the place of the sanitizer's library, which would print a report and carry on.
extern "C" [[gnu::visibility("hidden")]] void __ubsan_handle_type_mismatch_v1(void* place, void*) {
  const auto [file, line] = *static_cast<emulator::CheckedPlace*>(place);
  emulator::fault("%s:%u: misaligned access", file, line);
}
extern "C" [[gnu::visibility("hidden")]] void __ubsan_handle_out_of_bounds(void* place, void*) {
  const auto [file, line] = *static_cast<emulator::CheckedPlace*>(place);
  emulator::fault("%s:%u: index past the end of an array", file, line);
}
