// Asynchronous copies and the barriers that track them. A copy spoils its destination as early as a GPU might, and
// fills it as late: there is poison from the moment it is issued until a wait that covers it returns.
#include <cstring>
#include <vector>

#include "internal.h"

namespace emulator {
namespace {

// It stays a call to the C library, where AddressSanitizer checks it.
[[gnu::noipa]] void read_global(u8* to, const void* from, u32 bytes) { memcpy(to, from, bytes); }

// One thread's calls of copy_async, in their order.
struct CopyQueue {
  struct Copy { u8* to; u8 data[16]; };

  std::vector<Copy> copies;
  std::vector<u32> group_ends;
  u32 landed = 0;

  void land_until(u32 end) {
    for (; landed < end; landed++) memcpy(copies[landed].to, copies[landed].data, 16);
  }
};

// What a barrier's phase waits for: one bulk copy, or a queue up to some point.
struct Delivery {
  u8* to;
  const void* from;
  u32 size;  // bytes of the bulk copy, or copies of the queue
  CopyQueue* queue;

  void land() const {
    if (queue) queue->land_until(size);
    else read_global(to, from, size);
  }
};

// It counts a copy as done once it is issued; only the data is held back.
struct MemoryBarrier {
  u32 arrivals, pending_arrivals;
  i64 pending_bytes = 0;
  u32 parity = 0;                     // of the phase that is open
  std::vector<Delivery> deliveries{};
  u32 due = 0;                        // the first so many deliveries belong to phases that are complete
  u32 sleepers[most_warps] = {};

  void complete_if_done() {
    if (pending_arrivals || pending_bytes) return;
    pending_arrivals = arrivals, parity ^= 1, due = deliveries.size();
    for (u32 warp = 0; warp < most_warps; warp++)
      if (sleepers[warp]) wake(warp, sleepers[warp]), sleepers[warp] = 0;
  }

  void land_due() {
    for (u32 i = 0; i < due; i++) deliveries[i].land();
    deliveries.erase(deliveries.begin(), deliveries.begin() + due);
    due = 0;
  }
};

constexpr u32 largest_count = (1 << 20) - 1;  // of a barrier's arrivals, and of its bytes
constexpr u64 barrier_tag = 0xffffba5eull << 32;

CopyQueue queues[most_threads];
u32 queues_in_use;  // none past these has anything to clear
std::vector<MemoryBarrier> memory_barriers;

CopyQueue& own_queue() {
  if (position.thread.x >= queues_in_use) queues_in_use = position.thread.x + 1;
  return queues[position.thread.x];
}

// A barrier's 8 bytes hold its tagged index, so a kernel that overwrites them is found out.
u64& barrier_word(u32 address, Line line) { return *reinterpret_cast<u64*>(checked_shared(address, 8, 8, line)); }

MemoryBarrier& barrier_at(u32 address, Line line) {
  const u64 index = barrier_word(address, line) ^ barrier_tag;
  if (index >= memory_barriers.size()) fault("line %d: the barrier is not initialised, or was overwritten", line.number);
  return memory_barriers[index];
}

void check_source(const void* from, u32 bytes, Line line) {
  if (u64(from) % 16) fault("line %d: the source of a copy is misaligned for 16 bytes", line.number);
  if (bytes % 16 || !bytes) fault("line %d: a bulk copy of %u bytes is not a positive multiple of 16", line.number, bytes);
}

}  // namespace

void copy_async(u32 to, const void* from, u32 bytes, Line line) {
  check_source(from, 16, line);
  if (bytes > 16) fault("line %d: copy_async cannot read %u bytes", line.number, bytes);
  CopyQueue::Copy copy{checked_shared(to, 16, 16, line), {}};
  read_global(copy.data, from, bytes);
  memset(copy.to, poison, 16);
  own_queue().copies.push_back(copy);
}

void commit_copies() {
  CopyQueue& queue = own_queue();
  queue.group_ends.push_back(queue.copies.size());
}

void wait_for_copies(u32 pending) {
  CopyQueue& queue = own_queue();
  if (queue.group_ends.size() > pending) queue.land_until(queue.group_ends.end()[-1 - i64(pending)]);
}

void copy_bulk(u32 to, const void* from, u32 bytes, u32 address, Line line) {
  check_source(from, bytes, line);
  u8* destination = checked_shared(to, bytes, 16, line);
  memset(destination, poison, bytes);
  MemoryBarrier& barrier = barrier_at(address, line);
  barrier.deliveries.push_back({destination, from, bytes, nullptr});
  barrier.pending_bytes -= bytes;
  barrier.complete_if_done();
}

void barrier_init(u32 address, u32 arrivals, Line line) {
  if (arrivals < 1 || arrivals > largest_count) fault("line %d: a barrier cannot count %u arrivals", line.number, arrivals);
  barrier_word(address, line) = barrier_tag | memory_barriers.size();
  memory_barriers.push_back({arrivals, arrivals});
}

void barrier_arrive(u32 address, u32 expected_bytes, Line line) {
  MemoryBarrier& barrier = barrier_at(address, line);
  if (!barrier.pending_arrivals) fault("line %d: more than the barrier's %u arrivals in one phase", line.number, barrier.arrivals);
  barrier.pending_arrivals--;
  barrier.pending_bytes += expected_bytes;
  if (barrier.pending_bytes > largest_count) fault("line %d: a barrier cannot count %lld bytes", line.number, barrier.pending_bytes);
  barrier.complete_if_done();
}

void barrier_arrive_after_copies(u32 address, Line line) {
  CopyQueue& queue = own_queue();
  barrier_at(address, line).deliveries.push_back({nullptr, nullptr, u32(queue.copies.size()), &queue});
  barrier_arrive(address, 0, line);
}

void barrier_wait(u32 address, u32 parity, Line line) {
  if (parity > 1) fault("line %d: a barrier's parity is 0 or 1, not %u", line.number, parity);
  // A thread that sleeps through two phases misses the one it waited for, as it may on a GPU.
  while (barrier_at(address, line).parity == parity) {
    barrier_at(address, line).sleepers[position.thread.x / 32] |= 1u << position.thread.x % 32;
    sleep_at("barrier_wait", line);
  }
  barrier_at(address, line).land_due();
}

void reset_copies() {
  for (; queues_in_use; queues_in_use--) {
    CopyQueue& queue = queues[queues_in_use - 1];
    queue.copies.clear(), queue.group_ends.clear(), queue.landed = 0;
  }
  memory_barriers.clear();
}

// On a GPU such a copy could land in the shared memory of the next block.
void check_copies_landed() {
  for (const MemoryBarrier& barrier : memory_barriers)
    for (const Delivery& delivery : barrier.deliveries)
      if (!delivery.queue) fault("the block ended with a bulk copy that no thread had waited for");
}

}  // namespace emulator
