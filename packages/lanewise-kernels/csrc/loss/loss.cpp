// Cuts the rows into blocks, and shares the blocks among threads.
#include "loss/loss.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>

#include "base/memory.h"
#include "loss/kernels.h"

namespace lanewise::loss {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
// About the work that waking a thread costs.
constexpr int64_t kElementsPerTask = 1 << 15;
// Few long tasks: two threads that fault in the same huge page both clear it.
constexpr int64_t kTasksPerThread = 4;
// NLL's forward keeps nothing per row, so its blocks need not fit in L1.
constexpr int64_t kNllBlockRows = 4096;
// A copy of this size has left the caches by the time that the backward reads it.
constexpr int64_t kStreamedFromBytes = 32 << 20;

// Whether consecutive rows lie `strides.inner` apart all the way through.
bool rows_are_evenly_spaced(const Problem& problem, Strides& strides) {
  if (problem.inner == 1) strides.inner = strides.outer;
  return problem.outer == 1 || strides.outer == problem.inner * strides.inner;
}

void merge_row_axes(Problem& problem) {
  problem.inner = problem.rows();
  problem.outer = 1;
}

// A function of the shape alone, because the blocks fix the order of summation.
int64_t rows_per_block(const Problem& problem) {
  // Vectors that run across rows need a few cache lines of them.
  const int64_t fewest = problem.strides.classes == 1 ? 1 : 64;
  return std::clamp<int64_t>(4 * kElementsPerTask / problem.classes / fewest * fewest, fewest,
                             kBlockRows);
}

// Calls fn(block, first row, rows) for each block.
template <class Fn>
void for_each_block(int64_t rows, int64_t block_rows, int64_t row_elements, Team team, Fn fn) {
  const int64_t blocks = ceil_div(rows, block_rows);
  const int64_t tasks = std::min({blocks, ceil_div(rows * row_elements, kElementsPerTask),
                                  std::max(team.threads, 1) * kTasksPerThread});
  parallel_for(team, tasks, [&](int64_t task, int) {
    for (int64_t block = blocks * task / tasks; block < blocks * (task + 1) / tasks; ++block) {
      const int64_t first = block * block_rows;
      fn(block, first, static_cast<int>(std::min(block_rows, rows - first)));
    }
  });
}

// While the kernel's pass has left them in the cache.
void copy_rows(const Problem& problem, int64_t first, int64_t rows, void* copy) {
  const int64_t size = with_dtype(problem.dtype, []<class T>(T) { return sizeof(T); });
  const bool streams = problem.rows() * problem.classes * size >= kStreamedFromBytes;
  const auto copy_run = [&](int64_t start, int64_t length) {
    void* to = static_cast<char*>(copy) + start * size;
    const void* from = static_cast<const char*>(problem.scores) + start * size;
    if (streams) return stream_copy(to, from, length * size);
    std::memcpy(to, from, length * size);
  };
  const Strides strides = problem.strides;
  for (int64_t row = first, length; row < first + rows; row += length) {
    length = std::min(first + rows - row, problem.inner - row % problem.inner);
    const int64_t start = row / problem.inner * strides.outer + row % problem.inner * strides.inner;
    if (strides.classes == 1 || problem.classes == 1) {
      copy_run(start, length * problem.classes);
    } else {
      for (int64_t c = 0; c < problem.classes; ++c) copy_run(start + c * strides.classes, length);
    }
  }
  if (streams) finish_streaming();
}

class SmoothingShares {
 public:
  explicit SmoothingShares(const Problem& problem) {
    if (problem.smoothing <= 0) return;
    problem.dtype == DType::kFloat64 ? fill(problem, doubles_) : fill(problem, floats_);
  }
  Smoothing view;

 private:
  template <class Wide>
  void fill(const Problem& problem, std::vector<Wide>& shares) {
    constexpr int kPadding = 16;
    const auto* weights = static_cast<const Wide*>(problem.weights);
    const double share = problem.smoothing / problem.classes;
    shares.resize(problem.classes + kPadding);
    double total_weight = 0;
    for (int64_t c = 0; c < problem.classes; ++c) {
      const double weight = weights ? weights[c] : 1;
      shares[c] = share * weight;
      total_weight += weight;
    }
    view = {shares.data(), share * total_weight};
  }
  std::vector<float> floats_;
  std::vector<double> doubles_;
};

}  // namespace

double Totals::mean() const { return weight == 0 ? kNaN : loss / weight; }

Upstream Upstream::of_mean(double gradient, double total_weight) {
  return {nullptr, total_weight == 0 ? kNaN : gradient / total_weight};
}

Totals forward(const Problem& problem, void* row_losses, void* statistics, Team team, void* copy) {
  if (problem.rows() == 0) return {};
  const SmoothingShares shares(problem);
  ForwardJob job{problem, shares.view, row_losses, statistics};
  if (rows_are_evenly_spaced(problem, job.problem.strides)) merge_row_axes(job.problem);

  // NLL reads one score per row, but often a cache line for it.
  const int64_t row_elements = problem.softmax ? problem.classes : 4;
  const int64_t block_rows = problem.softmax ? rows_per_block(problem) : kNllBlockRows;
  std::vector<Totals> partial(ceil_div(problem.rows(), block_rows));
  const auto kernel =
      problem.softmax ? LANEWISE_DISPATCH(cross_entropy_forward) : LANEWISE_DISPATCH(nll_forward);
  for_each_block(problem.rows(), block_rows, row_elements, team,
                 [&](int64_t block, int64_t first, int rows) {
                   partial[block] = kernel(job, first, rows);
                   if (copy) copy_rows(job.problem, first, rows, copy);
                 });

  Totals totals;
  for (const Totals& block : partial) {
    totals.loss += block.loss;
    totals.weight += block.weight;
    if (!totals.bad_target) totals.bad_target = block.bad_target;
  }
  return totals;
}

BadTarget backward(const Problem& problem, const void* statistics, Upstream upstream,
                   void* gradient, Strides gradient_strides, Team team) {
  if (problem.rows() == 0) return {};
  const SmoothingShares shares(problem);
  BackwardJob job{problem, shares.view, statistics, upstream, gradient, gradient_strides};
  if (!problem.softmax) job.problem.strides = gradient_strides;
  if (problem.classes == 1) job.gradient_strides.classes = 1;
  const bool even_scores = rows_are_evenly_spaced(problem, job.problem.strides);
  if (rows_are_evenly_spaced(problem, job.gradient_strides) && even_scores) {
    merge_row_axes(job.problem);
  }
  if (job.gradient_strides.classes != 1 && job.gradient_strides.inner != 1) {
    throw std::invalid_argument("the gradient needs a stride of 1 along its classes or inner axis");
  }
  if (job.gradient_strides.classes != 1 && problem.classes > UINT32_MAX) {
    throw std::invalid_argument("more than 2^32 - 1 classes must lie next to each other");
  }

  const auto kernel = LANEWISE_DISPATCH(loss_backward);
  const int64_t block_rows = rows_per_block(job.problem);
  std::vector<BadTarget> found(ceil_div(problem.rows(), block_rows));
  for_each_block(
      problem.rows(), block_rows, problem.classes, team,
      [&](int64_t block, int64_t first, int rows) { found[block] = kernel(job, first, rows); });
  const auto bad =
      std::find_if(found.begin(), found.end(), [](BadTarget it) { return it.has_value(); });
  return bad == found.end() ? BadTarget{} : *bad;
}

}  // namespace lanewise::loss
