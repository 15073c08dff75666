// The inner loop of the sorted strategy: sum runs of entries with one key, four entries at a time.
//
// The four rows are read side by side, whether or not they belong to one run. Each lies in a page
// of its own, and a core that waits for four pages at once is a quarter faster than for one.
#pragma once

#include "scatter/radix_sort.h"
#include "scatter/rows.h"

namespace lanewise::scatter::LANEWISE_ISA {

constexpr int kGroup = 4;

template <class T, int N>
struct Group {
  const T* rows[N];
  T* dests[N];
  const T* later_rows[N];
  const T* later_dests[N];
  bool later_runs_end;
};

// `sums` holds the open run. Bit j of kEnds says that a run ends with row j, and goes to its dest.
template <unsigned kEnds, int N, class T>
LANEWISE_INLINE void add_group(const Group<T, N>& group, Acc<T>* sums, int64_t width,
                               Acc<T> alpha) {
  const auto fetch = [&](int64_t c) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int j = 0; j < N; ++j) prefetch(group.later_rows[j] + c);
    if (!kEnds && !group.later_runs_end) return;
#pragma GCC unroll 4
    for (int j = 0; j < N; ++j) prefetch(group.later_dests[j] + c);
  };
  const auto add = [&](int64_t c, auto... count) __attribute__((always_inline)) {
    Vec<T> total = load(sums + c);
#pragma GCC unroll 4
    for (int j = 0; j < N; ++j) {
      total += alpha * load(group.rows[j] + c, count...);
      if (kEnds >> j & 1) {
        store(group.dests[j] + c, load(group.dests[j] + c, count...) + total, count...);
        total = splat<T>(kNoSum);
      }
    }
    store(sums + c, total);
  };
  constexpr int kLine = 64 / sizeof(T);
  int64_t c = 0;
  for (; c + kLine <= width; c += kLine) {
    fetch(c);
#pragma GCC unroll 2
    for (int v = 0; v < kLine; v += kLanes<T>) add(c + v);
  }
  if (c < width) fetch(c);
  fetch(width - 1);  // A row that is not aligned ends in one more line.
  for (; c + kLanes<T> <= width; c += kLanes<T>) add(c);
  if (c < width) add(c, int(width - c));
}

template <class T>
class Runs {
 public:
  // Entries up to `size` are looked at to prefetch for them.
  Runs(const Slice<T>& slice, const Entry* entries, int64_t size)
      : slice_(slice), entries_(entries), last_(size - 1) {
    std::fill_n(sums_, slice.width + kLanes<T>, kNoSum);
  }

  // Adds whole runs to their rows of dest.
  void add_to_dest(Range range) { add(range, true); }

  // Sums a part of one run.
  void sum_into(Acc<T>* partial, Range range) {
    add(range, false);
    std::copy_n(sums_, slice_.width, partial);
    std::fill_n(sums_, slice_.width, kNoSum);
  }

 private:
  __attribute__((noinline)) void add(const Range range, const bool finishes) {
    const Slice<T> slice = slice_;
    const Entry* entries = entries_;
    const int64_t last = last_, width = slice.width;
    const int64_t ahead = ceil_div(prefetch_distance<T>(width), 2 * kGroup) * kGroup;
    const auto row = [&](int64_t i) {
      return slice.source + entries[i].position * slice.source_stride;
    };
    const auto dest = [&](int64_t i) { return slice.dest + entries[i].key * slice.dest_stride; };
    const auto ends = [&](int64_t i) -> unsigned {
      return finishes & ((i == last) | (entries[i].key != entries[std::min(i + 1, last)].key));
    };
    const auto add_next =
        [&]<int N, unsigned... kEnds>(
            int64_t i, std::integer_sequence<unsigned, kEnds...>) __attribute__((always_inline)) {
          Group<T, N> group;
          unsigned found = 0;
          for (int j = 0; j < N; ++j) {
            const int64_t later = std::min(i + j + ahead, last);
            group.rows[j] = row(i + j);
            group.dests[j] = dest(i + j);
            group.later_rows[j] = row(later);
            group.later_dests[j] = dest(later);
            found |= ends(i + j) << j;
          }
          group.later_runs_end = group.later_dests[0] != dest(std::min(i + N + ahead, last));
          (void)((found == kEnds && (add_group<kEnds>(group, sums_, width, slice.alpha), true)) ||
                 ...);
        };

    int64_t i = range.begin;
    for (; slice.column_stride != 1 && i < range.end; ++i) {
      add_strided_row(sums_, row(i), slice.column_stride, width, slice.alpha);
      if (!ends(i)) continue;
      add_row(dest(i), sums_, width);
      std::fill_n(sums_, width, kNoSum);
    }
    for (; i + kGroup <= range.end; i += kGroup) {
      add_next.template operator()<kGroup>(i, std::make_integer_sequence<unsigned, 1 << kGroup>());
    }
    for (; i < range.end; ++i) {
      add_next.template operator()<1>(i, std::make_integer_sequence<unsigned, 2>());
    }
  }

  const Slice<T> slice_;
  const Entry* const entries_;
  const int64_t last_;
  // Even a cut run is summed here: its partial row lies beside those of other threads.
  alignas(64) Acc<T> sums_[kColumnBlock + kLanes<T>];
};

}  // namespace lanewise::scatter::LANEWISE_ISA
