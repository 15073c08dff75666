// Cross-entropy's forward pass over one block of rows. It reads the scores once, keeping a running
// maximum and a sum of exponentials that is rescaled whenever the maximum grows.
#include "loss/block.h"

namespace lanewise::LANEWISE_ISA {
namespace {

// From this many classes on, a row pays for the two reductions across lanes that it needs.
constexpr int64_t kFewestClassesAlongRow = 16;
// A row is taken in pieces that stay in L1 between the maximum and the exponentials.
constexpr int64_t kPieceClasses = 1024;
// Classes whose scores fit in registers, when a vector runs across rows.
constexpr int kClassGroup = 8;
constexpr int64_t kMostClassesAhead = 64;

template <class A>
using Doubles = VecOf<double, kLanes<A>>;

template <class A>
LANEWISE_INLINE Doubles<A> to_doubles(Vec<A> values) {
  return __builtin_convertvector(values, Doubles<A>);
}

// A running sum per row. Double, since it takes a term for every few classes of thousands.
template <class A>
struct RowSums {
  alignas(64) PerRow<double> values;

  LANEWISE_INLINE Doubles<A> wide(int row) const {
    Doubles<A> sums;
    std::memcpy(&sums, values + row, sizeof sums);
    return sums;
  }
  LANEWISE_INLINE Vec<A> get(int row) const { return __builtin_convertvector(wide(row), Vec<A>); }
  LANEWISE_INLINE void set(int row, Doubles<A> sums) {
    std::memcpy(values + row, &sums, sizeof sums);
  }
};

template <class A>
struct Softmax {
  const A* shares;               // Of the smoothing, or null.
  alignas(64) PerRow<A> peak;    // The maximum, or the lowest finite number.
  RowSums<A> sum;                // sum(exp(x - peak))
  alignas(64) PerRow<A> anchor;  // Near the scores, so that `spread` does not cancel.
  RowSums<A> spread;             // sum(share * (anchor - x))
};

// Vectors run along one row, which has at least a vector of classes.
template <class T, bool kSmooth, class A = Acc<T>>
LANEWISE_INLINE void scan_row(const T* scores, int64_t classes, Softmax<A>& state, int row) {
  constexpr int kStep = kLanes<T>;
  const A anchor = kSmooth ? state.anchor[row] : 0;
  A peak = std::numeric_limits<A>::lowest();
  double sum = 0, spread = 0;
  for (int64_t begin = 0; begin < classes; begin += kPieceClasses) {
    const int64_t end = std::min(begin + kPieceClasses, classes);
    // The last vector ends with the piece, and so may overlap the one before it.
    const Vec<T> last = load(scores + end - kStep);
    Vec<T> even = larger(splat<T>(peak), last), odd = even;
    int64_t c = begin;
    for (; c + 2 * kStep <= end; c += 2 * kStep) {
      even = larger(even, load(scores + c));
      odd = larger(odd, load(scores + c + kStep));
    }
    if (c + kStep <= end) even = larger(even, load(scores + c));
    const A raised = max_lanes(larger(even, odd));
    if (begin > 0 && raised != peak) sum *= exp_nonpositive<A>(splat<A>(peak - raised))[0];
    peak = raised;

    Vec<T> sums{}, spreads{};
    for (c = begin; c + kStep <= end; c += kStep) {
      prefetch<Cache::kL2>(scores, c + 2 * kPieceClasses);
      const Vec<T> x = load(scores + c);
      sums += exp_nonpositive<A>(x - peak);
      if constexpr (kSmooth) spreads += load(state.shares + c) * (anchor - x);
    }
    if (c < end) {
      const auto fresh = lane_numbers<A>() >= UnsignedOf<A>(c + kStep - end);
      sums += fresh ? exp_nonpositive<A>(last - peak) : Vec<T>{};
      if constexpr (kSmooth) {
        spreads += fresh ? load(state.shares + end - kStep) * (anchor - last) : Vec<T>{};
      }
    }
    sum += sum_lanes(sums);
    if constexpr (kSmooth) spread += sum_lanes(spreads);
  }
  state.peak[row] = peak;
  state.sum.values[row] = sum;
  if constexpr (kSmooth) state.spread.values[row] = spread;
}

// Vectors run across `length` adjacent rows, taking in the `group` classes from `begin`. State up
// to a vector past those rows is overwritten, so rows must be finished in order.
template <class T, class A = Acc<T>>
void scan_columns(const T* scores, int64_t class_stride, int64_t begin, int group, int64_t ahead,
                  Softmax<A>& state, int row, int length) {
  const auto take = [&](int i, auto read) __attribute__((always_inline)) {
    const int at = row + i;
    const Vec<T> before =
        begin ? load(state.peak + at) : splat<T>(std::numeric_limits<A>::lowest());
    Vec<T> x[kClassGroup] = {}, peak = before, sum{};
#pragma GCC unroll 8
    for (int k = 0; k < kClassGroup; ++k) {
      if (k < group) peak = larger(peak, x[k] = read(scores + k * class_stride + i));
    }
#pragma GCC unroll 8
    for (int k = 0; k < kClassGroup; ++k) {
      if (k < group) sum += exp_nonpositive<A>(x[k] - peak);
    }
    Doubles<A> total = to_doubles<A>(sum);
    if (begin) total += state.sum.wide(at) * to_doubles<A>(exp_nonpositive<A>(before - peak));
    store(state.peak + at, peak);
    state.sum.set(at, total);
    if (!state.shares) return;
    Vec<T> spread{};
#pragma GCC unroll 8
    for (int k = 0; k < kClassGroup; ++k) {
      if (k < group) spread += state.shares[begin + k] * (load(state.anchor + at) - x[k]);
    }
    state.spread.set(at, to_doubles<A>(spread) + (begin ? state.spread.wide(at) : Doubles<A>{}));
  };
  int i = 0;
  for (; i + kLanes<T> <= length; i += kLanes<T>) {
    take(i, [&](const T* from) {
      prefetch<Cache::kL2>(from, ahead);
      return load(from);
    });
  }
  if (i < length) take(i, [&](const T* from) { return load(from, length - i); });
}

// Any strides: each group of classes is first copied so that vectors can run across rows.
template <class T, class A = Acc<T>>
void scan_through_copy(const Block<A>& block, Softmax<A>& state) {
  const loss::Problem& problem = block.problem;
  const loss::Strides strides = problem.strides;
  alignas(64) PerRow<T> tile[kClassGroup];
  for (int64_t begin = 0; begin < problem.classes; begin += kClassGroup) {
    const int group = std::min<int64_t>(kClassGroup, problem.classes - begin);
    block.for_each_run([&](int row, int length, auto offset) {
      const T* scores =
          static_cast<const T*>(problem.scores) + offset(strides) + begin * strides.classes;
      for (int i = 0; i < length; ++i, scores += strides.inner) {
        prefetch<Cache::kL2>(scores, loss::kBlockRows * strides.inner);
#pragma GCC unroll 8
        for (int k = 0; k < kClassGroup; ++k) {
          if (k < group) tile[k][row + i] = scores[k * strides.classes];
        }
      }
    });
    scan_columns(tile[0], std::size(tile[0]), begin, group, 0, state, 0, block.rows);
  }
}

template <class T, class A = Acc<T>>
void scan(const Block<A>& block, Softmax<A>& state) {
  const loss::Problem& problem = block.problem;
  const loss::Strides strides = problem.strides;
  const auto* scores = static_cast<const T*>(problem.scores);
  if (strides.classes == 1 && problem.classes >= kFewestClassesAlongRow) {
    block.for_each_run([&](int row, int length, auto offset) {
      const T* from = scores + offset(strides);
      for (int i = row; i < row + length; ++i, from += strides.inner) {
        if (!block.counted[i]) {
          state.peak[i] = state.sum.values[i] = state.spread.values[i] = 0;
        } else if (state.shares) {
          scan_row<T, true>(from, problem.classes, state, i);
        } else {
          scan_row<T, false>(from, problem.classes, state, i);
        }
      }
    });
  } else if (strides.inner == 1 && problem.inner >= kLanes<T> / 2) {
    block.for_each_run([&](int row, int length, auto offset) {
      for (int64_t begin = 0; begin < problem.classes; begin += kClassGroup) {
        // The next rows of these classes, if L2 can hold them until then, else the next classes.
        const int64_t ahead = problem.classes <= kMostClassesAhead && length < problem.inner
                                  ? length
                                  : kClassGroup * strides.classes;
        scan_columns(scores + offset(strides) + begin * strides.classes, strides.classes, begin,
                     std::min<int64_t>(kClassGroup, problem.classes - begin), ahead, state, row,
                     length);
      }
    });
  } else {
    scan_through_copy<T>(block, state);
  }
}

// Each row's score at its label.
template <class T, class A = Acc<T>>
void pick(const Block<A>& block, A* __restrict picked) {
  const loss::Strides strides = block.problem.strides;
  block.for_each_run([&](int row, int length, auto offset) {
    const T* scores = static_cast<const T*>(block.problem.scores) + offset(strides);
    for (int i = row; i < row + length; ++i, scores += strides.inner) {
      picked[i] = widen(scores[block.label[i] * strides.classes]);
    }
  });
  store(picked + block.rows, Vec<A>{});
}

template <class T, class A = Acc<T>>
loss::Totals forward(const loss::ForwardJob& job, int64_t first, int rows) {
  const Block<A> block(job.problem, first, rows);
  alignas(64) PerRow<A> picked;
  Softmax<A> state;
  state.shares = static_cast<const A*>(job.smoothing.shares);
  if (state.shares) {
    constexpr A kMasked = -1e30;  // Such a score is a mask, and says nothing about the others.
    pick<T>(block, picked);
    for (int i = 0; i < rows + kLanes<T>; ++i) {
      state.anchor[i] = picked[i] > kMasked ? picked[i] : 0;
    }
  }
  scan<T>(block, state);
  if (!state.shares) pick<T>(block, picked);  // Now that the scores are in the cache.

  const A kept = 1 - job.problem.smoothing, smoothed = job.smoothing.total;
  A* statistics = static_cast<A*>(job.statistics);
  Doubles<A> losses{}, weights{};
  for (int i = 0; i < rows; i += kLanes<T>) {
    const Vec<T> peak = load(state.peak + i), sum = state.sum.get(i), log = log_of_sum<A>(sum);
    const Vec<T> weight = load(block.weight + i);
    Vec<T> loss = kept * weight * (log + (peak - load(picked + i)));
    if (state.shares) {
      loss += smoothed * (log + (peak - load(state.anchor + i))) + state.spread.get(i);
    }
    const auto counted = load(block.counted + i) != 0;
    const auto save = [&](A* to, Vec<T> values) {
      store_some(to + first + i, counted ? values : Vec<T>{}, rows - i);
    };
    losses += to_doubles<A>(counted ? loss : Vec<T>{});
    weights += to_doubles<A>(counted ? weight : Vec<T>{});
    if (job.row_losses) save(static_cast<A*>(job.row_losses), loss);
    if (statistics) {
      save(statistics, peak);
      save(statistics + job.problem.rows(), (kept * weight + smoothed) / sum);
    }
  }
  return {sum_lanes(losses), sum_lanes(weights), block.bad_target};
}

}  // namespace

loss::Totals cross_entropy_forward(const loss::ForwardJob& job, int64_t first, int rows) {
  return with_dtype(job.problem.dtype, [&]<class T>(T) { return forward<T>(job, first, rows); });
}

}  // namespace lanewise::LANEWISE_ISA
