// Asking for memory before it is needed.
#pragma once

#include <cstdint>

namespace lanewise {

// L1 serves a stream best. L2 can wait for more lines at once, which scattered reads need.
enum class Cache { kL2 = 2, kL1 = 3 };

// Asks for the cache line `offset` elements on. It need not exist.
template <Cache kInto = Cache::kL1, class T>
inline __attribute__((always_inline)) void prefetch(const T* from, uint64_t offset = 0) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + offset * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, static_cast<int>(kInto));
  // GCC takes a function that only prefetches for one without effect, and drops calls to it.
  asm volatile("");
}

}  // namespace lanewise
