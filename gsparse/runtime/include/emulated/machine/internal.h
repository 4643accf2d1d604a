// The functions that the source files of the emulated machine share.
#pragma once

#include "../machine.h"

namespace emulator {

constexpr u32 max_threads = 1024, max_warps = max_threads / 32;
constexpr u8 poison = 0xff;  // repeated, it is a NaN in every float format

template <class Visit> void for_each_bit(u32 mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(__builtin_ctz(mask));
}

// ---- scheduler.cpp

extern u32 live_warps, live_lanes[max_warps];  // These masks have a bit for each warp or lane that has not returned.

void seed_scheduler(u64 seed);
u32 random_bits();
// Runs the block that `position` names.
void run_block(const Launch& launch);
// Lets other threads run until one of them wakes this one. A deadlock is reported with `reason` and `line`.
void sleep_at(const char* reason, Line line);
void wake(u32 warp, u32 lanes);
// Ends the running warp's turn at its next sleep, even if some of its lanes could go on.
void end_turn();
// Drops the threads that a fault has left in the middle of a kernel.
void abandon_threads();

// ---- rendezvous.cpp

void reset_rendezvous();
// Completes the collectives that were waiting only for this thread, which has just returned.
void leave_rendezvous(u32 thread);
void join_named_barrier(const Collective& collective, u32 barrier, u32 warps, Line line);

// ---- shared_memory.cpp

void place_shared_memory(u32 bytes);
void poison_shared_memory();
void check_shared_margins();
bool is_near_shared_memory(const void* pointer);

// ---- copies.cpp

void reset_copies();
void check_copies_landed();

}  // namespace emulator
