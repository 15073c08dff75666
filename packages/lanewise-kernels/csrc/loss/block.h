// A block of consecutive rows: where their scores are, and what their targets say.
#pragma once

#include <algorithm>

#include "base/vec_math.h"
#include "loss/kernels.h"

namespace lanewise::LANEWISE_ISA {

// One value per row, with room for a whole vector at any row.
template <class E>
using PerRow = E[loss::kBlockRows + 16];

// Up to a vector of the `left` elements that remain; whole ones are cheaper before AVX-512.
template <class T>
LANEWISE_INLINE Vec<T> load_some(const T* from, int left) {
  return left >= kLanes<T> ? load(from) : load(from, left);
}
template <class T>
LANEWISE_INLINE void store_some(T* to, Vec<T> values, int left) {
  left >= kLanes<T> ? store(to, values) : store(to, values, left);
}

// Calls `fn` with the problem's targets, as a pointer to their type.
template <class Fn>
decltype(auto) with_targets(const loss::Problem& problem, Fn fn) {
  switch (problem.target_type) {
    case loss::TargetType::kUInt8:
      return fn(static_cast<const uint8_t*>(problem.targets));
    case loss::TargetType::kInt32:
      return fn(static_cast<const int32_t*>(problem.targets));
    default:
      return fn(static_cast<const int64_t*>(problem.targets));
  }
}

struct Rows {
  const loss::Problem& problem;
  const int64_t first;
  const int rows;

  // Calls fn(row, length, offset) for each run of rows that lie `strides.inner` apart, where
  // offset(strides) is the run's start.
  template <class Fn>
  LANEWISE_INLINE void for_each_run(Fn fn) const {
    int64_t outer = first / problem.inner, inner = first % problem.inner;
    for (int row = 0; row < rows; ++outer, inner = 0) {
      const int length = std::min<int64_t>(rows - row, problem.inner - inner);
      fn(row, length, [=](const loss::Strides& strides) {
        return outer * strides.outer + inner * strides.inner;
      });
      row += length;
    }
  }
};

template <class A>
struct Block : Rows {
  loss::BadTarget bad_target;
  alignas(64) PerRow<int64_t> label;  // Always a class: 0 stands in for what is not.
  alignas(64) PerRow<A> counted;      // 0 for an ignored row and past the end, else 1.
  alignas(64) PerRow<A> weight;       // Of the label.

  Block(const loss::Problem& problem, int64_t first, int rows) : Rows{problem, first, rows} {
    if (!with_targets(problem, [&](auto* targets) { return read(targets + first); })) {
      replace_bad_labels();
    }
    if (const auto* weights = static_cast<const A*>(problem.weights)) {
      for (int i = 0; i < rows; ++i) weight[i] *= weights[label[i]];
    }
    store(counted + rows, Vec<A>{});
    store(weight + rows, Vec<A>{});
  }

 private:
  // Returns whether every target is a class or ignored.
  template <class Target>
  bool read(const Target* __restrict targets) {
    const int64_t ignored = problem.ignore_index, classes = problem.classes;
    const int count = rows;
    int64_t signs = 0;
    for (int i = 0; i < count; ++i) {
      const int64_t target = targets[i];
      const int64_t wanted = target == ignored ? 0 : target;
      label[i] = wanted;
      counted[i] = weight[i] = target != ignored;
      signs |= wanted | (classes - 1 - static_cast<uint64_t>(wanted));
    }
    return signs >= 0;
  }

  void replace_bad_labels() {
    for (int i = 0; i < rows; ++i) {
      if (label[i] >= 0 && label[i] < problem.classes) continue;
      if (!bad_target) bad_target = label[i];
      label[i] = 0;
      weight[i] = std::numeric_limits<A>::quiet_NaN();
    }
  }
};

}  // namespace lanewise::LANEWISE_ISA
