// Scratch memory, huge pages and large copies.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lanewise {

// Asks for huge pages wherever the range covers a whole one. Call it before the first write:
// it makes a large fresh buffer several times cheaper to fault in.
void advise_huge_pages(void* data, size_t bytes);

// A memcpy that writes past the caches, and so does not first read what it overwrites. Call
// `finish_streaming` before another thread reads the copy.
void stream_copy(void* to, const void* from, size_t bytes);
void finish_streaming();

// The most scratch memory that was in use at once since the last call.
size_t peak_scratch_bytes();

// Uninitialised memory, aligned to a cache line.
class ScratchBytes {
 public:
  explicit ScratchBytes(size_t bytes);
  ~ScratchBytes();
  ScratchBytes(const ScratchBytes&) = delete;
  ScratchBytes& operator=(const ScratchBytes&) = delete;

 protected:
  void* data_ = nullptr;

 private:
  size_t bytes_, mapped_ = 0;
};

template <class T>
class Scratch : ScratchBytes {
 public:
  explicit Scratch(int64_t count) : ScratchBytes(count * sizeof(T)) {}
  T* data() const { return static_cast<T*>(data_); }
  T& operator[](int64_t i) const { return data()[i]; }
};

}  // namespace lanewise
