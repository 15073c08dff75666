// The inner loop of private copies for narrow rows. It is bound by instructions, so each index is
// used where it lies and no key is made.
#pragma once

#include "scatter/in_order.h"

namespace lanewise::scatter::LANEWISE_ISA {

// One or two dense index arrays of one type.
template <class I, int kColumns>
class DenseIndex {
 public:
  explicit DenseIndex(const Problem& problem) {
    for (int c = 0; c < kColumns; ++c) {
      arrays_[c] = static_cast<const I*>(problem.indices[c].data);
      bounds_[c] = problem.indices[c].bound;
    }
  }

  LANEWISE_INLINE bool in_range(int64_t at) const {
    return value(0, at) < bounds_[0] && value(kLast, at) < bounds_[kLast];
  }

  LANEWISE_INLINE uint64_t row(int64_t at) const {
    return kLast ? value(0, at) * bounds_[kLast] + value(kLast, at) : value(0, at);
  }

  // Whether every kStride-th of the next kRun entries is the same. Its result is one branch, which
  // a few random rows would otherwise mispredict.
  template <int kStride>
  LANEWISE_INLINE bool repeats(int64_t at) const {
    I differences = 0;
    for (const I* array : arrays_) {
      for (int j = kStride - 1; j < kRun; j += kStride) differences |= array[at + j] ^ array[at];
    }
    return !differences;
  }

  LANEWISE_INLINE void fetch_ahead(int64_t at, int64_t entries) const {
    for (const I* array : arrays_) prefetch_stream(array + at, entries * sizeof(I));
  }

 private:
  static constexpr int kLast = kColumns - 1;
  uint64_t value(int column, int64_t at) const { return int64_t(arrays_[column][at]); }

  const I* arrays_[kColumns];
  uint64_t bounds_[kColumns];
};

// Stops near the end or at an index that needs more than a check, and returns that position.
template <class Index, int kWidth, bool kPrefetch, class T>
int64_t add_without_keys(const Problem& problem, const Slice<T>& slice, Acc<T>* sums, Range range) {
  const Index index(problem);
  const T* source = slice.source;
  const Acc<T> alpha = slice.alpha;
  constexpr int64_t kAhead = kPrefetch ? kMostAhead : 0;
  constexpr int kStep = kWidth == 1 ? 16 : 8;
  int64_t at = range.begin;
  for (; at + kRun + kAhead <= range.end; at += kRun) {
    if (kWidth == 1 && index.template repeats<8>(at) && index.template repeats<1>(at)) {
      if (!index.in_range(at)) break;
      index.fetch_ahead(at, kRun);
      sums[index.row(at)] += alpha * sum_of_run(source + at);
      continue;
    }
    for (int64_t step = at; step < at + kRun; step += kStep) {
      index.fetch_ahead(step, kStep);
      prefetch_stream(source + step * kWidth, kStep * kWidth * sizeof(T));
#pragma GCC unroll 16
      for (int j = 0; j < kStep; ++j) {
        const int64_t i = step + j;
        if (!index.in_range(i)) [[unlikely]] {
          return i;
        }
        // Of an index that is not checked yet, which cannot fault.
        if constexpr (kPrefetch) prefetch(sums, index.row(i + kAhead) * kWidth);
        add_row(sums + index.row(i) * kWidth, source + i * kWidth, kWidth, alpha);
      }
    }
  }
  return at;
}

template <class T>
using KeylessLoop = int64_t (*)(const Problem&, const Slice<T>&, Acc<T>*, Range);

template <class I, class T>
KeylessLoop<T> keyless_loop_for(size_t columns, int64_t width, bool cached) {
  using One = DenseIndex<I, 1>;
  if (columns == 2) return width == 1 ? add_without_keys<DenseIndex<I, 2>, 1, true, T> : nullptr;
  switch (width) {
    case 1:
      return cached ? add_without_keys<One, 1, false, T> : add_without_keys<One, 1, true, T>;
    case 2:
      return add_without_keys<One, 2, true, T>;
    case 3:
      return add_without_keys<One, 3, true, T>;
    case 4:
      return add_without_keys<One, 4, true, T>;
    case 8:
      return add_without_keys<One, 8, true, T>;
    default:
      return nullptr;
  }
}

// The loop for this problem and densely packed sums, or null if it needs keys.
template <class T>
KeylessLoop<T> keyless_loop(const Problem& problem, Window window, const Slice<T>& slice,
                            bool cached) {
  if (!needs_no_keys(problem) || window.rows != problem.rows ||
      slice.source_stride != slice.width || slice.column_stride != 1) {
    return nullptr;
  }
  const auto loop_for =
      problem.indices[0].is_int64 ? keyless_loop_for<int64_t, T> : keyless_loop_for<int32_t, T>;
  return loop_for(problem.indices.size(), slice.width, cached);
}

}  // namespace lanewise::scatter::LANEWISE_ISA
