// The inner loop of the strategies that do not sort: add each entry to its row of sums, in order.
#pragma once

#include "scatter/rows.h"

namespace lanewise::scatter::LANEWISE_ISA {

template <class T>
struct Sums {
  Acc<T>* data;
  int64_t stride;
  bool cached;  // Small enough that prefetching would only cost.
};

template <class T>
Sums<T> sums_at(Acc<T>* data, int64_t rows, int64_t stride) {
  return {data, stride, rows * stride * sizeof(Acc<T>) <= (256 << 10)};
}

// Calls `add` with these rows of sums, or with new ones on the stack that are then added to them.
template <class T, class Fn>
void with_unshared_sums(Acc<T>* data, int64_t rows, int64_t width, int64_t stride, int64_t entries,
                        Fn add) {
  alignas(64) Acc<T> stack[kStackSumsBytes / sizeof(Acc<T>)];
  const bool on_stack = rows * width <= std::ssize(stack) && entries >= 16 * rows;
  if (on_stack) std::fill_n(stack, rows * width, kNoSum);
  add(on_stack ? sums_at<T>(stack, rows, width) : sums_at<T>(data, rows, stride));
  if (on_stack) add_summed_rows(data, stride, stack, rows, width);
}

// Entry i is source row `first + i`, or `first + offsets[i]` where there are offsets.
struct Entries {
  const Key* keys;
  const uint32_t* offsets;
  int64_t first, size;
  int64_t surplus = 0;  // Entries past the last whose keys may be read, to prefetch for them.
};

constexpr int kSideBySide = 4;
template <class T>
constexpr int kLine = 64 / sizeof(T);

// Adds the next few rows a cache line of each at a time, because memory serves several streams
// faster than one. Each sum still receives its terms in order.
template <class T>
LANEWISE_INLINE void add_side_by_side(int64_t first, int64_t ahead, int64_t width, Acc<T> alpha,
                                      auto row, auto sum) {
  const T* rows[kSideBySide];
  Acc<T>* sums[kSideBySide];
  Coming<T, Acc<T>> coming[kSideBySide];
  for (int j = 0; j < kSideBySide; ++j) {
    rows[j] = row(first + j);
    sums[j] = sum(first + j);
    coming[j] = {row(first + j + ahead), sum(first + j + ahead)};
  }
  for (int64_t c = 0; c < width; c += kLine<T>) {
#pragma GCC unroll 4
    for (int j = 0; j < kSideBySide; ++j) {
      coming[j].fetch(c);
      if constexpr (sizeof(T) == 2) prefetch(coming[j].target + c + kLine<float>);
      add_row(sums[j] + c, rows[j] + c, kLine<T>, alpha);
    }
  }
}

// A width of 0 means the slice's own. kDense promises that both row strides equal the width.
template <int kWidth, bool kOffsets, bool kDense = (kWidth > 0), class T>
void add_entries(const Slice<T> slice, const Sums<T> sums, const Entries entries) {
  const int64_t width = kWidth ? kWidth : slice.width;
  const int64_t source_stride = kDense ? kWidth : slice.source_stride;
  const int64_t sums_stride = kDense ? kWidth : sums.stride;
  const T* source = slice.source + entries.first * source_stride;
  const auto row = [&](int64_t i) {
    return source + (kOffsets ? entries.offsets[i] : i) * source_stride;
  };
  const auto sum = [&](int64_t i) { return sums.data + entries.keys[i] * sums_stride; };
  const int64_t ahead = prefetch_distance<T>(width);
  const int64_t prefetch_end = std::min(entries.size, entries.size + entries.surplus - ahead);
  int64_t i = 0;
  if constexpr (kWidth == 0) {
    const int64_t far = std::max<int64_t>(ahead, kSideBySide);
    const int64_t groups_end = std::min(entries.size, entries.size + entries.surplus - far);
    for (; width % kLine<T> == 0 && i + kSideBySide <= groups_end; i += kSideBySide) {
      add_side_by_side<T>(i, far, width, slice.alpha, row, sum);
    }
    for (; i < prefetch_end; ++i) {
      const Coming<T, Acc<T>> coming{row(i + ahead), sum(i + ahead)};
      add_row(sum(i), row(i), width, slice.alpha, coming);
    }
  } else {
    // Narrow rows share cache lines, so their source is fetched as a stream, a line per step.
    constexpr int64_t kStep = 16 / kWidth;
    for (; sums.cached && i + kStep <= entries.size; i += kStep) {
      prefetch_stream(row(i));
#pragma GCC unroll 16
      for (int j = 0; j < kStep; ++j) add_row(sum(i + j), row(i + j), width, slice.alpha);
    }
    for (; i + kStep <= prefetch_end; i += kStep) {
      prefetch_stream(row(i));
#pragma GCC unroll 16
      for (int j = 0; j < kStep; ++j) {
        prefetch(sum(i + j + ahead));
        add_row(sum(i + j), row(i + j), width, slice.alpha);
      }
    }
  }
  for (; i < entries.size; ++i) add_row(sum(i), row(i), width, slice.alpha);
}

template <bool kOffsets, class T>
void add_single_values(const Slice<T>& slice, Sums<T> sums, Entries entries) {
  if (slice.source_stride == 1 && sums.stride == 1) {
    add_entries<1, kOffsets, true>(slice, sums, entries);
  } else {
    add_entries<1, kOffsets, false>(slice, sums, entries);
  }
}

// Adding single values to one address waits for the store each time, so runs this long are summed
// first.
constexpr int64_t kRun = 64;

template <class T>
LANEWISE_INLINE Acc<T> sum_of_run(const T* values) {
  prefetch_stream(values, kRun * sizeof(T));
  Vec<T> lanes = load(values);
  for (int64_t j = kLanes<T>; j < kRun; j += kLanes<T>) lanes += load(values + j);
  return sum_lanes(lanes);
}

template <class T>
void add_runs_and_single_values(const Slice<T>& slice, Sums<T> sums, Entries entries) {
  const Key* keys = entries.keys;
  int64_t done = 0;
  const auto add_singly_up_to = [&](int64_t end) {
    add_single_values<false>(slice, sums,
                             {keys + done, nullptr, entries.first + done, end - done,
                              entries.surplus + entries.size - end});
  };
  for (int64_t i = 0; i + kRun <= entries.size && slice.source_stride <= 1; i += kRun) {
    if (keys[i] != keys[i + kRun - 1]) continue;
    Key differences = 0;
    for (int64_t j = 0; j < kRun; ++j) differences |= keys[i + j] ^ keys[i];
    if (differences) continue;
    if (done < i) add_singly_up_to(i);
    const Acc<T> total = slice.source_stride ? sum_of_run(slice.source + entries.first + i)
                                             : kRun * widen(*slice.source);
    sums.data[keys[i] * sums.stride] += slice.alpha * total;
    done = i + kRun;
  }
  add_singly_up_to(entries.size);
}

template <bool kOffsets, class T>
void add_in_order(const Slice<T>& slice, Sums<T> sums, Entries entries) {
  if (slice.column_stride != 1) {
    for (int64_t i = 0; i < entries.size; ++i) {
      const int64_t position = entries.first + (kOffsets ? entries.offsets[i] : i);
      add_strided_row(sums.data + entries.keys[i] * sums.stride,
                      slice.source + position * slice.source_stride, slice.column_stride,
                      slice.width, slice.alpha);
    }
    return;
  }
  if (slice.width == 1) {
    return kOffsets ? add_single_values<true>(slice, sums, entries)
                    : add_runs_and_single_values(slice, sums, entries);
  }
  const bool dense = slice.source_stride == slice.width && sums.stride == slice.width;
  switch (dense ? slice.width : 0) {
    case 2:
      return add_entries<2, kOffsets>(slice, sums, entries);
    case 3:
      return add_entries<3, kOffsets>(slice, sums, entries);
    case 4:
      return add_entries<4, kOffsets>(slice, sums, entries);
    case 8:
      return add_entries<8, kOffsets>(slice, sums, entries);
    default:
      return add_entries<0, kOffsets>(slice, sums, entries);
  }
}

}  // namespace lanewise::scatter::LANEWISE_ISA
