#include "base/memory.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <new>
#include <vector>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace lanewise {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kSmallestMapping = 128 << 10;
constexpr std::align_val_t kCacheLine{64};
// A training loop asks for the same sizes at every step. Keeping this much mapped between calls
// saves the page faults, which can cost as much as the kernel itself.
constexpr size_t kMostKept = 64 << 20;

constexpr uintptr_t round_up(uintptr_t value, size_t step) {
  return (value + step - 1) / step * step;
}

struct Mapping {
  void* data;
  size_t bytes;
};

std::atomic<size_t> in_use{0}, peak{0};
std::mutex kept_mutex;
std::vector<Mapping>& kept = *new std::vector<Mapping>;  // Oldest first. Outlives exit handlers.
size_t kept_bytes = 0;
[[maybe_unused]] const int fork_handler = pthread_atfork(
    [] { kept_mutex.lock(); }, [] { kept_mutex.unlock(); }, [] { kept_mutex.unlock(); });

Mapping map_aligned(size_t bytes) {
  bytes = round_up(bytes, sysconf(_SC_PAGESIZE));
  void* wide =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (wide == MAP_FAILED) throw std::bad_alloc();
  char* data = reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(wide), kHugePage));
  const size_t head = data - static_cast<char*>(wide);
  if (head) munmap(wide, head);
  munmap(data + bytes, kHugePage - head);
  advise_huge_pages(data, bytes);
  return {data, bytes};
}

Mapping take(size_t bytes) {
  {
    std::lock_guard lock(kept_mutex);
    for (size_t i = kept.size(); i-- > 0;) {
      const Mapping mapping = kept[i];
      if (mapping.bytes < bytes || mapping.bytes > bytes + bytes / 4) continue;
      kept.erase(kept.begin() + i);
      kept_bytes -= mapping.bytes;
      return mapping;
    }
  }
  return map_aligned(bytes);
}

void give_back(Mapping mapping) {
  if (mapping.bytes > kMostKept) {
    munmap(mapping.data, mapping.bytes);
    return;
  }
  std::lock_guard lock(kept_mutex);
  kept.push_back(mapping);
  for (kept_bytes += mapping.bytes; kept_bytes > kMostKept; kept.erase(kept.begin())) {
    munmap(kept.front().data, kept.front().bytes);
    kept_bytes -= kept.front().bytes;
  }
}

}  // namespace

void advise_huge_pages(void* data, size_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = round_up(start, kHugePage);
  const uintptr_t last = (start + bytes) / kHugePage * kHugePage;
  // Only advice: a kernel without transparent huge pages refuses it, which costs speed alone.
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

#if defined(__SSE2__)
void stream_copy(void* to, const void* from, size_t bytes) {
  auto* target = static_cast<char*>(to);
  const auto* source = static_cast<const char*>(from);
  // Only whole lines, since the next copy may begin in the last one.
  size_t done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % 64);
  std::memcpy(target, source, done);
  for (const size_t end = done + (bytes - done) / 64 * 64; done < end; done += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(target + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + done)));
  }
  std::memcpy(target + done, source + done, bytes - done);
}
void finish_streaming() { _mm_sfence(); }
#else
void stream_copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
void finish_streaming() {}
#endif

size_t peak_scratch_bytes() { return peak.exchange(in_use); }

ScratchBytes::ScratchBytes(size_t bytes) : bytes_(bytes) {
  if (bytes >= kSmallestMapping) {
    const Mapping mapping = take(bytes);
    data_ = mapping.data;
    mapped_ = mapping.bytes;
  } else {
    data_ = ::operator new(bytes, kCacheLine);
  }
  const size_t now = in_use += bytes;
  for (size_t seen = peak; seen < now && !peak.compare_exchange_weak(seen, now);) {
  }
}

ScratchBytes::~ScratchBytes() {
  in_use -= bytes_;
  if (mapped_) {
    give_back({data_, mapped_});
  } else {
    ::operator delete(data_, kCacheLine);
  }
}

}  // namespace lanewise
