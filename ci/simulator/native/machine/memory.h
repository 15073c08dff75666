// Every access to memory comes through here, to be checked and counted. Device memory is the
// host's.
#pragma once

#include <map>

#include "machine/wave.h"

namespace cdna {

// Atomics, which come as a read and then a write, cannot race.
enum class Touch { kRead, kWrite, kAtomicRead, kAtomicWrite };

// What kernels may touch, as start and size: what hipMalloc gave, and the next launch's arguments.
inline std::map<u64, u64> allocations, lent;

// Forgets what was lent to the launch, and who touched what.
void finish_launch();

// Set when an access races with an earlier one, for the interpreter to say where.
inline const char* pending_race = nullptr;

void touch_global(Wave& wave, u64 address, void* data, u32 size, Touch how);
void touch_lds(Wave& wave, u32 address, void* data, u32 size, Touch how);
void touch_scratch(Wave& wave, int lane, u64 address, void* data, u32 size, Touch how);
// Any of the three, by the address.
void touch_flat(Wave& wave, int lane, u64 address, void* data, u32 size, Touch how);

// Counts the cache lines that the lanes of one instruction touch, as a cache sees them: it merges
// the requests of one instruction, and serves each instruction by itself.
class LineCounter {
 public:
  // Call this after the access.
  void add(u64 address, u32 size);
  ~LineCounter();

 private:
  static constexpr u64 kLineBytes = 128;
  u64 lines_[2 * kLanes];
  int used_ = 0;
};

}  // namespace cdna
