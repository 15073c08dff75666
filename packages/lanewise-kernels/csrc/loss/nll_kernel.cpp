// NLL's forward pass over one block of rows. It waits for memory, not for arithmetic, so it is one
// scalar loop that never stops asking for the lines ahead.
#include "loss/block.h"

namespace lanewise::LANEWISE_ISA {
namespace {

// Enough rows to cover the latency of memory. No hardware prefetcher can guess a target.
constexpr int64_t kRowsAhead = 240;

template <class T, bool kPlain, bool kAdjacent, class Target, class A = Acc<T>>
loss::Totals sum_rows(const loss::ForwardJob& job, const Rows& block, const Target* targets) {
  const loss::Problem& problem = job.problem;
  const loss::Strides strides = problem.strides;
  const int64_t ignored = problem.ignore_index;
  const uint64_t classes = problem.classes;
  const auto* weights = static_cast<const A*>(problem.weights);
  A* row_losses = static_cast<A*>(job.row_losses);
  const int64_t far = std::min(kRowsAhead, problem.rows() - block.first - block.rows);
  const int64_t near = far / 5;
  const int64_t class_stride = kAdjacent ? 1 : strides.classes;

  loss::Totals totals;
  block.for_each_run([&](int row, int length, auto offset) {
    const T* scores = static_cast<const T*>(problem.scores) + offset(strides);
    double losses = 0, counted_weights = 0;
    for (int64_t i = block.first + row, end = i + length; i < end; ++i, scores += strides.inner) {
      const auto score_ahead = [&](int64_t rows) {
        return rows * strides.inner + uint64_t(targets[i + rows]) * class_stride;
      };
      if constexpr (kAdjacent) {
        prefetch(scores, score_ahead(far));
      } else {
        prefetch<Cache::kL2>(scores, score_ahead(far));
        prefetch(scores, score_ahead(near));
      }
      prefetch(targets, i + 3 * kRowsAhead);
      const int64_t target = targets[i];
      A weight = 0, loss = 0;
      if (target != ignored) {
        if (static_cast<uint64_t>(target) < classes) [[likely]] {
          weight = !kPlain && weights ? weights[target] : 1;
          loss = -weight * widen(scores[target * class_stride]);
        } else {
          if (!totals.bad_target) totals.bad_target = target;
          weight = loss = std::numeric_limits<A>::quiet_NaN();
        }
        losses += loss;
        counted_weights += weight;
      }
      if (!kPlain && row_losses) row_losses[i] = loss;
    }
    totals.loss += losses;
    totals.weight += counted_weights;
  });
  return totals;
}

}  // namespace

loss::Totals nll_forward(const loss::ForwardJob& job, int64_t first, int rows) {
  const Rows block{job.problem, first, rows};
  return with_dtype(job.problem.dtype, [&]<class T>(T) {
    return with_targets(job.problem, [&](auto* targets) {
      const bool plain = !job.problem.weights && !job.row_losses;
      if (job.problem.strides.classes == 1) {
        return plain ? sum_rows<T, true, true>(job, block, targets)
                     : sum_rows<T, false, true>(job, block, targets);
      }
      return plain ? sum_rows<T, true, false>(job, block, targets)
                   : sum_rows<T, false, false>(job, block, targets);
    });
  });
}

}  // namespace lanewise::LANEWISE_ISA
