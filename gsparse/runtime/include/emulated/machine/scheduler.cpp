// Runs a block's threads one at a time. A thread runs until it must wait; a warp keeps its turn until none of its
// lanes can go on. Each warp thus gets as far ahead of the others as the kernel's barriers allow.
#include <bit>
#include <cstdio>

#include "fiber.h"
#include "internal.h"

namespace emulator {

Position position;
u32 live_warps, live_lanes[max_warps];

namespace {

struct Thread {
  Fiber fiber;
  const char* reason;  // why it last slept
  int line;
};

Thread threads[max_threads];
Fiber host;
const Launch* current_launch;
u32 ready_warps, ready_lanes[max_warps];
bool turn_is_over;
u64 random_state;

u32 random_member(u32 mask) {
  const u32 start = random_bits() % 32;
  return (start + std::countr_zero(std::rotr(mask, start))) % 32;
}

// Names the places where threads wait, and how many wait at each.
[[noreturn]] void report_deadlock() {
  struct { const Thread* example; u32 count; } places[4] = {};
  for_each_bit(live_warps, [&](u32 warp) {
    for_each_bit(live_lanes[warp], [&](u32 lane) {
      const Thread& thread = threads[32 * warp + lane];
      for (auto& [example, count] : places) {
        if (example && (example->reason != thread.reason || example->line != thread.line)) continue;
        example = &thread, count++;
        break;
      }
    });
  });
  char text[400], *end = text;
  for (const auto& [example, count] : places)
    if (example) end += snprintf(end, 100, ", %u at %.40s on line %d", count, example->reason, example->line);
  fault("deadlock: threads wait in vain%s", text);
}

void run_thread();

void run_next(Fiber& running) {
  u32 warp = position.thread.x / 32;
  if (turn_is_over || !ready_lanes[warp]) {
    if (!live_warps) return running.switch_to(host, nullptr);
    if (!ready_warps) report_deadlock();
    warp = random_member(ready_warps);
    turn_is_over = false;
  }
  const u32 lane = random_member(ready_lanes[warp]);
  if (!(ready_lanes[warp] &= ~(1u << lane))) ready_warps &= ~(1u << warp);
  position.thread.x = 32 * warp + lane;
  running.switch_to(threads[position.thread.x].fiber, run_thread);
}

// A fiber serves the same thread of every block, in launch after launch.
void run_thread() {
  for (;;) {
    current_launch->run(current_launch->parameters);
    const u32 thread = position.thread.x, warp = thread / 32;
    if (!(live_lanes[warp] &= ~(1u << thread % 32))) live_warps &= ~(1u << warp);
    leave_rendezvous(thread);
    run_next(threads[thread].fiber);
  }
}

}  // namespace

// Without the hashing, neighbouring seeds would give similar orders.
void seed_scheduler(u64 seed) {
  random_state = seed;
  for (int round = 0; round < 3; round++) {
    const u32 bits = random_bits();
    random_state ^= bits;
  }
}

u32 random_bits() {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;  // Knuth's MMIX generator
  return random_state >> 32;
}

void run_block(const Launch& launch) {
  current_launch = &launch;
  live_warps = ready_warps = ~0u >> (32 - (launch.threads + 31) / 32);
  for (u32 warp = 0; warp < max_warps; warp++) {
    const int beyond = 32 * (warp + 1) - launch.threads;
    live_lanes[warp] = ready_lanes[warp] = beyond <= 0 ? ~0u : beyond < 32 ? ~0u >> beyond : 0;
  }
  end_turn();
  run_next(host);
}

void sleep_at(const char* reason, Line line) {
  Thread& thread = threads[position.thread.x];
  thread.reason = reason, thread.line = line.number;
  run_next(thread.fiber);
}

void wake(u32 warp, u32 lanes) {
  ready_lanes[warp] |= lanes;
  ready_warps |= 1u << warp;
}

void end_turn() { turn_is_over = true; }

void abandon_threads() {
  for (Thread& thread : threads) thread.fiber.abandon();
}

}  // namespace emulator
