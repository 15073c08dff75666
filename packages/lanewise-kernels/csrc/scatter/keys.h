// From index arrays to checked row numbers.
#pragma once

#include <algorithm>
#include <atomic>
#include <string>

#include "base/prefetch.h"
#include "scatter/plan.h"

namespace lanewise::scatter::LANEWISE_ISA {

// Keys are made in short blocks, so that the fetch of the next overlaps with work on this one.
constexpr int64_t kKeyBlock = 256;

// The hardware's prefetcher stops at each 4 KiB page, so even plain streams are fetched ahead.
inline void prefetch_stream(const void* at, int64_t bytes = 1) {
  const char* next_page = static_cast<const char*>(at) + 4096;
  for (int64_t i = 0; i < bytes; i += 64) prefetch(next_page + i);
}

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

inline Range part_of(int64_t total, int64_t part, int64_t parts) {
  return {total * part / parts, total * (part + 1) / parts};
}

inline Range block_of(int64_t total, int64_t block, int64_t block_size) {
  return {block * block_size, std::min(total, (block + 1) * block_size)};
}

class KeyReader {
 public:
  KeyReader(const Problem& problem, Window window) : problem_(problem), window_(window) {}

  // Writes the keys of the positions in `range`, and returns whether it dropped any.
  bool read(Range range, Key* keys) const {
    bool dropped = false;
    for (int64_t begin = range.begin; begin < range.end; begin += kKeyBlock, keys += kKeyBlock) {
      dropped |= read_block({begin, std::min(begin + kKeyBlock, range.end)}, keys);
    }
    return dropped;
  }

  // The same for every position, in parallel.
  bool read_all(Key* keys, Team team) const {
    constexpr int64_t kTaskKeys = 64 * kKeyBlock;
    std::atomic<bool> dropped = false;
    parallel_for(team, ceil_div(problem_.count, kTaskKeys), [&](int64_t task, int) {
      const Range range = block_of(problem_.count, task, kTaskKeys);
      if (read(range, keys + range.begin)) dropped = true;
    });
    return dropped;
  }

 private:
  bool read_block(Range range, Key* keys) const {
    if (window_.rows != problem_.rows || !read_if_in_range(range, keys)) {
      for (int64_t i = 0; i < range.size(); ++i) keys[i] = read_one(range.begin + i);
      return true;
    }
    if (problem_.skipped_row < 0) return false;
    std::replace(keys, keys + range.size(), Key(problem_.skipped_row), Key(window_.rows));
    return true;
  }

  // The vectorised path. It gives up if an index is out of range.
  bool read_if_in_range(Range range, Key* keys) const {
    bool first = true;
    for (const IndexColumn& column : problem_.indices) {
      const bool in_range = column.is_int64 ? fold<int64_t>(column, range, first, keys)
                                            : fold<int32_t>(column, range, first, keys);
      if (!in_range) return false;
      first = false;
    }
    return true;
  }

  template <class I>
  bool fold(const IndexColumn& column, Range range, bool first, Key* __restrict keys) const {
    const int64_t stride = column.stride, bound = column.bound, size = range.size();
    const int64_t wrap = problem_.wrap_negative ? bound : 0;
    const I* __restrict values = static_cast<const I*>(column.data) + range.begin * stride;
    uint64_t signs = 0;  // Its top bit is set by any index below 0 or above bound - 1.
    const auto checked = [&](int64_t value) {
      const uint64_t index = value + (value < 0 ? wrap : 0);
      signs |= index | (bound - 1 - index);
      return Key(index);
    };
    if (stride != 1) {
      for (int64_t i = 0; i < size; ++i) {
        keys[i] = (first ? 0 : keys[i] * Key(bound)) + checked(values[i * stride]);
      }
      return signs >> 63 == 0;
    }
    prefetch_stream(values, size * sizeof(I));
    if (first) {
      for (int64_t i = 0; i < size; ++i) keys[i] = checked(values[i]);
    } else {
      for (int64_t i = 0; i < size; ++i) keys[i] = keys[i] * Key(bound) + checked(values[i]);
    }
    return signs >> 63 == 0;
  }

  Key read_one(int64_t position) const {
    int64_t row = 0;
    for (const IndexColumn& column : problem_.indices) {
      const int64_t value = column.at(position);
      const int64_t index = value < 0 && problem_.wrap_negative ? value + column.bound : value;
      if (index < 0 || index >= column.bound) {
        if (problem_.drop_out_of_range) return window_.rows;
        throw std::out_of_range(
            "index " + std::to_string(value) + " is out of bounds for dimension " +
            std::to_string(column.dimension) + " with size " + std::to_string(column.bound));
      }
      row = row * column.bound + index;
    }
    const int64_t key = row - window_.first_row;
    return row == problem_.skipped_row || key < 0 || key >= window_.rows ? window_.rows : key;
  }

  const Problem& problem_;
  const Window window_;
};

}  // namespace lanewise::scatter::LANEWISE_ISA
