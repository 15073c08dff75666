// For `x[:, idx]`, where many slices of single values share one index: give each slice a lane,
// so that one key and one vector addition serve a whole group of slices.
#pragma once

#include <utility>

#include "base/memory.h"
#include "scatter/rows.h"

namespace lanewise::scatter::LANEWISE_ISA {

// Alternates the lanes of a and b, from lane kFirst on.
template <int kFirst, class V, int... I>
LANEWISE_INLINE V zip(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + I / 2 + I % 2 * sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(kFirst + I / 2 + I % 2 * int(sizeof...(I)))...});
#endif
}

template <int N, class V>
LANEWISE_INLINE void transpose(V (&square)[N]) {
  constexpr auto kEachLane = std::make_integer_sequence<int, N>();
#pragma GCC unroll 4
  for (int step = 1; step < N; step *= 2) {
    V zipped[N];
    for (int i = 0; i < N / 2; ++i) {
      zipped[2 * i] = zip<0>(square[i], square[i + N / 2], kEachLane);
      zipped[2 * i + 1] = zip<N / 2>(square[i], square[i + N / 2], kEachLane);
    }
    for (int i = 0; i < N; ++i) square[i] = zipped[i];
  }
}

template <class T>
void sum_interleaved_slices(const Problem& problem, Window window, const Plan& plan) {
  constexpr int N = kLanes<T>;
  const int64_t count = problem.count, rows = window.rows;
  const Scratch<Key> keys(count);
  KeyReader(problem, window).read_all(keys.data(), plan.team);

  // No more buffers than whole groups, which keeps them within one copy of the destination.
  const int64_t groups = ceil_div(problem.outer, N);
  const int64_t tasks = std::clamp<int64_t>(problem.outer / N, 1, plan.team.threads);
  const Scratch<Vec<T>> buffers(tasks * (rows + 1));  // The last row takes dropped entries.

  const auto sum_group = [&](Range slices, Vec<T>* sums) {
    const Slice<T> first(problem, window, slices.begin);
    const T* sources[N];  // Spare lanes repeat the last slice, and are not written back.
    for (int lane = 0; lane < N; ++lane) {
      sources[lane] =
          first.source + std::min<int64_t>(lane, slices.size() - 1) * problem.source_outer_stride;
    }
    std::fill_n(sums, rows + 1, splat<T>(kNoSum));
    Vec<T> square[N];
    int64_t i = 0;
    for (; first.source_stride == 1 && i + N <= count; i += N) {
      for (int lane = 0; lane < N; ++lane) {
        prefetch(sources[lane] + i + 8 * N);
        square[lane] = load(sources[lane] + i);
      }
      transpose(square);
      for (int j = 0; j < N; ++j) sums[keys[i + j]] += first.alpha * square[j];
    }
    for (; i < count; ++i) {
      Vec<T> values{};
      for (int lane = 0; lane < N; ++lane)
        values[lane] = widen(sources[lane][i * first.source_stride]);
      sums[keys[i]] += first.alpha * values;
    }

    int64_t row = 0;
    for (; first.dest_stride == 1 && row + N <= rows; row += N) {
      std::copy_n(sums + row, N, square);
      transpose(square);
      // The slices share the index, so a row that is summed in one is named in all.
      const bool all_named = summed_lanes<T>(square[0]) == (1u << N) - 1;
      T* dest = first.dest + row;
      for (int lane = 0; lane < slices.size(); ++lane, dest += problem.dest_outer_stride) {
        if (all_named) {
          store(dest, load(dest) + square[lane]);
        } else {
          add_if_summed<T>(dest, square[lane]);
        }
      }
    }
    for (; row < rows; ++row) {
      for (int lane = 0; lane < slices.size(); ++lane) {
        T* dest = first.dest + lane * problem.dest_outer_stride + row * first.dest_stride;
        add_if_summed<T>(dest, sums[row][lane]);
      }
    }
  };
  parallel_for(plan.team, tasks, [&](int64_t task, int) {
    Vec<T> stack[kStackSumsBytes / sizeof(Vec<T>)];
    Vec<T>* sums = rows < std::ssize(stack) ? stack : &buffers[task * (rows + 1)];
    for (int64_t group = task; group < groups; group += tasks) {
      sum_group(block_of(problem.outer, group, N), sums);
    }
  });
}

}  // namespace lanewise::scatter::LANEWISE_ISA
