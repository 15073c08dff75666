#include "scatter/plan.h"

#include <algorithm>

namespace lanewise::scatter {
namespace {

// Deterministic plans are made for this many threads, however many run them.
constexpr int kNominalThreads = 8;
// Every owner reads all the keys, so more owners than this add traffic and no speed.
constexpr int64_t kMostOwners = 16;
constexpr int64_t kTileElements = 1 << 16;

// Past this, rows that are visited again have left the last-level cache in between.
constexpr int64_t kCachedBytes = 32 << 20;

struct Shape {
  int64_t outer, rows, count, width;
  int64_t sum_bytes;  // Of one accumulator.
  bool is_half;
  int64_t threads;  // For each outer slice.

  // How many arrays of accumulator rows fit in two float32 copies of dest and some bytes per index.
  int64_t arrays_that_fit(int64_t array_rows, int64_t bytes_per_index) const {
    const int64_t budget = 8 * outer * rows * width + bytes_per_index * count;
    return budget / (outer * array_rows * width * sum_bytes);
  }
};

int64_t private_copies(const Shape& s) {
  // Where copies are nearly free, more of them balance the threads and shorten the sums.
  const int64_t nearly_free = std::min<int64_t>(s.count / (64 * s.rows + 4096), 256);
  const int64_t wanted = std::max(s.threads, nearly_free / s.threads * s.threads);
  return std::clamp<int64_t>(s.arrays_that_fit(s.rows + 1, 28), 1, wanted);
}

int64_t sorted_tiles(const Shape& s) {
  const int64_t wanted = ceil_div(s.count * std::min(s.width, kColumnBlock), kTileElements);
  // Each tile has two partial rows; the sort takes 20 of the 32 bytes per index.
  return std::clamp<int64_t>(s.arrays_that_fit(2, 12), 1, wanted);
}

// The share of the entries that go to the most frequent row, estimated from a small sample.
double hottest_share(const Problem& problem) {
  constexpr int64_t kSamples = 128;
  uint64_t rows[kSamples] = {};
  for (const IndexColumn& column : problem.indices) {
    for (int64_t i = 0; i < kSamples; ++i) {
      // Golden-ratio steps, because evenly spaced samples fall in step with padded batches.
      const int64_t position = uint32_t(i * 0x9e3779b9) * uint64_t(problem.count) >> 32;
      rows[i] = rows[i] * column.bound + column.at(position);
    }
  }
  std::sort(rows, rows + kSamples);
  int64_t longest = 1;
  for (int64_t i = 1, run = 1; i < kSamples; ++i) {
    run = rows[i] == rows[i - 1] ? run + 1 : 1;
    longest = std::max(longest, run);
  }
  return double(longest) / kSamples;
}

Strategy choose(const Shape& s, const Problem& problem) {
  const int64_t sums_bytes = s.rows * s.width * s.sum_bytes;
  const bool narrow = s.width <= 16, cached = sums_bytes <= kCachedBytes;
  if (s.width == 1 && s.outer >= kMostLanes && 2 * s.count >= s.rows &&
      sums_bytes * kMostLanes <= kCachedBytes / 4) {
    return Strategy::kInterleavedSlices;
  }
  // Long runs of wide rows repay the sort, unless a copy for each thread would stay in the cache.
  if (s.width >= 128 && s.count >= 8 * s.rows && sums_bytes > kCachedBytes / 4) {
    return Strategy::kSortedSegments;
  }
  // Each copy is cleared and merged, which must cost less than the entries that it takes.
  const int64_t entries_per_row = narrow ? 2 : 8;
  // Enough slices keep the threads busy without copies, but only a copy is summed without keys.
  const bool wants_copies =
      s.threads > 1 || s.outer == 1 || (s.width == 1 && s.count >= 16 * s.rows);
  if (wants_copies && s.count >= entries_per_row * s.threads * s.rows && (cached || narrow) &&
      s.arrays_that_fit(s.rows + 1, 28) >= s.threads) {
    return Strategy::kPrivateCopies;
  }
  // Single values need no keys there, which repays a copy that is cached from far fewer entries.
  const bool keyless = s.width == 1 && needs_no_keys(problem);
  if (keyless && s.outer == 1 && 4 * s.count >= s.threads * s.rows &&
      sums_bytes * s.threads <= kCachedBytes / 4 &&
      s.arrays_that_fit(s.rows + 1, 28) >= s.threads) {
    return Strategy::kPrivateCopies;
  }
  // Half precision sums in a float32 copy of every row, named or not.
  if (s.is_half && (s.width >= 64 || s.count * (narrow ? 8 : 1) < s.rows * (narrow ? 1 : 2))) {
    return Strategy::kSortedSegments;
  }
  // Sorting costs as much per entry as moving a narrow row several times.
  if (narrow) return Strategy::kRowOwners;
  if (s.threads > kMostOwners || (!cached && s.count >= 2 * s.rows)) {
    return Strategy::kSortedSegments;
  }
  const bool one_owner_would_lag = s.threads > 1 && hottest_share(problem) * s.threads > 0.75;
  return one_owner_would_lag ? Strategy::kSortedSegments : Strategy::kRowOwners;
}

}  // namespace

bool needs_no_keys(const Problem& problem) {
  const IndexColumn &first = problem.indices.front(), &last = problem.indices.back();
  return problem.indices.size() <= 2 && first.stride == 1 && last.stride == 1 &&
         first.is_int64 == last.is_int64 && problem.skipped_row < 0;
}

Plan make_plan(const Problem& problem, int64_t rows, const Options& options) {
  const bool parallel = problem.outer * problem.count * problem.width >= options.parallel_from;
  const Team team = parallel ? options.team : Team{};
  const int threads = parallel && options.deterministic ? kNominalThreads : team.threads;
  const Shape shape{
      .outer = problem.outer,
      .rows = rows,
      .count = problem.count,
      .width = problem.width,
      .sum_bytes = problem.dtype == DType::kFloat64 ? 8 : 4,
      .is_half = problem.dtype == DType::kFloat16 || problem.dtype == DType::kBFloat16,
      .threads = ceil_div(threads, problem.outer),
  };
  const Strategy strategy = options.strategy ? *options.strategy : choose(shape, problem);
  switch (strategy) {
    case Strategy::kPrivateCopies:
      return {strategy, private_copies(shape), team};
    case Strategy::kRowOwners:
      return {strategy, std::min({shape.threads, kMostOwners, rows}), team};
    case Strategy::kInterleavedSlices:
      if (problem.width != 1) throw std::invalid_argument("interleaved slices need a width of 1");
      return {strategy, 1, team};
    default:
      return {strategy, sorted_tiles(shape), team};
  }
}

}  // namespace lanewise::scatter
