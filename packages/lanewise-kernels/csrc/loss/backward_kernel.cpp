// The backward pass over one block of rows. With g the gradient of a row's loss,
//
//   gradient[c] = g (exp(x[c] - peak) slope - share[c] - [c == t] (1 - e) w[t])
//
// where the forward saved `peak` and `slope`. NLL has only the last term.
#include "loss/block.h"

namespace lanewise::LANEWISE_ISA {
namespace {

// The formula's factors for each row, with g multiplied in.
template <class A>
struct Factors {
  const A* shares;  // Of the smoothing, or null.
  alignas(64) PerRow<A> upstream;
  alignas(64) PerRow<A> at_label;
  alignas(64) PerRow<A> peak;
  alignas(64) PerRow<A> slope;

  Factors(const loss::BackwardJob& job, const Block<A>& block)
      : shares(static_cast<const A*>(job.smoothing.shares)) {
    const A* per_row = static_cast<const A*>(job.upstream.per_row);
    const A* statistics = static_cast<const A*>(job.statistics);
    const A kept = 1 - job.problem.smoothing;
    // One vector further than the rows, for runs that start between two vectors.
    for (int i = 0; i < block.rows + kLanes<A>; i += kLanes<A>) {
      const int left = std::max(block.rows - i, 0), at = std::min(i, block.rows);
      const auto fetch = [&](const A* from) { return load_some(from + block.first + at, left); };
      const Vec<A> g = per_row ? fetch(per_row) : splat<A>(job.upstream.uniform);
      store(upstream + at, g);
      store(at_label + at,
            load(block.counted + at) != 0 ? -kept * load(block.weight + at) * g : Vec<A>{});
      if (!job.problem.softmax) continue;
      store(peak + at, fetch(statistics));
      store(slope + at, fetch(statistics + job.problem.rows()) * g);
    }
  }
};

// to[i] = fn(from[i * stride], i) for i in [0, count), a vector at a time.
template <class T, class Fn>
LANEWISE_INLINE void map_line(const T* from, int64_t stride, T* to, int64_t count, int64_t ahead,
                              Fn fn) {
  constexpr int kStep = kLanes<T>;
  if (stride != 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = from[i * stride];
    from = to;
  }
  prefetch<Cache::kL2>(from, count - 1 + ahead);
  if (count < kStep) return store(to, fn(load(from, count), 0), count);
  // The last vector may overlap the one before it, so it is read before anything is written.
  const Vec<T> last = load(from + count - kStep);
  for (int64_t i = 0; i + kStep < count; i += kStep) {
    prefetch<Cache::kL2>(from, i + ahead);
    prefetch<Cache::kL2>(to, i + ahead);
    store(to + i, fn(load(from + i), i));
  }
  store(to + count - kStep, fn(last, count - kStep));
}

// Vectors run along each row.
template <class T, bool kSmooth, class A = Acc<T>>
void softmax_along_rows(const loss::BackwardJob& job, const Block<A>& block,
                        const Factors<A>& factors) {
  constexpr int64_t kAhead = 4096 / sizeof(T);
  const loss::Strides strides = job.problem.strides;
  const int64_t classes = job.problem.classes, step = job.gradient_strides.inner;
  const A* shares = factors.shares;
  const auto formula = [&](int row) {
    const A upstream = factors.upstream[row], at_label = factors.at_label[row];
    const A peak = factors.peak[row], slope = factors.slope[row];
    const int64_t label = block.label[row];
    return [=](Vec<T> x, int64_t c) {
      const UnsignedOf<A> lane = std::min<uint64_t>(label - c, kLanes<T>);
      Vec<T> rest = lane_numbers<A>() == lane ? splat<A>(at_label) : Vec<T>{};
      if constexpr (kSmooth) rest -= load(shares + c) * upstream;
      return exp_nonpositive<A>(x - peak) * slope + rest;
    };
  };
  block.for_each_run([&](int row, int length, auto offset) {
    const T* from = static_cast<const T*>(job.problem.scores) + offset(strides);
    T* to = static_cast<T*>(job.gradient) + offset(job.gradient_strides);
    if (classes < kLanes<T> && strides.classes == 1) {
      // A short row's vector reaches into the next row. Where the gradient overwrites the scores,
      // each load would wait for the store before it, so many rows are read before any is written.
      constexpr int kRows = 32;
      for (int first = row; first < row + length; first += kRows) {
        const int count = std::min(kRows, row + length - first);
        Vec<T> results[kRows];
        for (int i = 0; i < count; ++i, from += strides.inner) {
          prefetch<Cache::kL2>(from, kAhead);
          const Vec<T> result = formula(first + i)(load(from, classes), 0);
          results[i] = splat<A>(block.counted[first + i]) != 0 ? result : Vec<T>{};
        }
        for (int i = 0; i < count; ++i, to += step) store(to, results[i], classes);
      }
      return;
    }
    for (int i = row; i < row + length; ++i, from += strides.inner, to += step) {
      if (block.counted[i]) {
        map_line(from, strides.classes, to, classes, kAhead, formula(i));
      } else {
        std::memset(to, 0, classes * sizeof(T));
      }
    }
  });
}

template <class T, class A = Acc<T>>
void nll_along_rows(const loss::BackwardJob& job, const Block<A>& block,
                    const Factors<A>& factors) {
  const int64_t classes = job.problem.classes, step = job.gradient_strides.inner;
  block.for_each_run([&](int row, int length, auto offset) {
    T* to = static_cast<T*>(job.gradient) + offset(job.gradient_strides);
    const bool dense = step == classes;
    if (dense) std::memset(to, 0, length * classes * sizeof(T));
    for (int i = row; i < row + length; ++i, to += step) {
      if (!dense) std::memset(to, 0, classes * sizeof(T));
      to[block.label[i]] = narrow<T>(factors.at_label[i]);
    }
  });
}

// Vectors run across adjacent rows, one class after another.
template <class T, class A = Acc<T>>
void across_rows(const loss::BackwardJob& job, const Block<A>& block, const Factors<A>& factors) {
  const loss::Problem& problem = job.problem;
  const loss::Strides strides = problem.strides, gradient_strides = job.gradient_strides;
  alignas(64) PerRow<UnsignedOf<A>> labels;
  std::fill_n(std::copy_n(block.label, block.rows, labels), kLanes<T>, 0);
  const auto at_label = [&](int row, UnsignedOf<A> c) {
    BitsOf<A> label;
    std::memcpy(&label, labels + row, sizeof label);
    return label == c ? load(factors.at_label + row) : Vec<T>{};
  };

  block.for_each_run([&](int row, int length, auto offset) {
    const int64_t ahead = 2 * strides.classes;
    T* to = static_cast<T*>(job.gradient) + offset(gradient_strides);
    // A short sample is one piece of memory, and clearing it beats a part-filled vector per class.
    if (!problem.softmax && gradient_strides.classes == length) {
      std::memset(to, 0, problem.classes * length * sizeof(T));
      for (int i = 0; i < length; ++i) {
        to[block.label[row + i] * length + i] = narrow<T>(factors.at_label[row + i]);
      }
      return;
    }
    for (int64_t c = 0; c < problem.classes; ++c, to += gradient_strides.classes) {
      if (!problem.softmax) {
        for (int i = 0; i < length; i += kLanes<T>) {
          prefetch<Cache::kL2>(to, i + 2 * gradient_strides.classes);
          store_some(to + i, at_label(row + i, c), length - i);
        }
        continue;
      }
      const T* from = static_cast<const T*>(problem.scores) + offset(strides) + c * strides.classes;
      const A share = factors.shares ? factors.shares[c] : 0;
      map_line(from, strides.inner, to, length, ahead, [&](Vec<T> x, int64_t i) {
        i += row;
        const Vec<T> rest = at_label(i, c) - share * load(factors.upstream + i);
        const Vec<T> p = exp_nonpositive<A>(x - load(factors.peak + i));
        return load(block.counted + i) != 0 ? p * load(factors.slope + i) + rest : Vec<T>{};
      });
    }
  });
}

template <class T, class A = Acc<T>>
loss::BadTarget backward(const loss::BackwardJob& job, int64_t first, int rows) {
  const Block<A> block(job.problem, first, rows);
  const Factors<A> factors(job, block);
  if (job.gradient_strides.classes != 1) {
    across_rows<T>(job, block, factors);
  } else if (!job.problem.softmax) {
    nll_along_rows<T>(job, block, factors);
  } else if (factors.shares) {
    softmax_along_rows<T, true>(job, block, factors);
  } else {
    softmax_along_rows<T, false>(job, block, factors);
  }
  return block.bad_target;
}

}  // namespace

loss::BadTarget loss_backward(const loss::BackwardJob& job, int64_t first, int rows) {
  return with_dtype(job.problem.dtype, [&]<class T>(T) { return backward<T>(job, first, rows); });
}

}  // namespace lanewise::LANEWISE_ISA
