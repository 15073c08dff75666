// Row arithmetic that the strategies share.
#pragma once

#include <array>
#include <cmath>
#include <utility>

#include "base/vec.h"
#include "scatter/keys.h"

namespace lanewise::scatter::LANEWISE_ISA {

using namespace lanewise::LANEWISE_ISA;

// Sums start here rather than at +0.0, because adding it changes no number. So a sum that is still
// here needs no writing, which is how rows that no index names are left alone: another process may
// be updating them in shared memory.
constexpr float kNoSum = -0.0f;

// One outer slice of the problem, typed.
template <class T>
struct Slice {
  Slice(const Problem& problem, Window window, int64_t outer)
      : dest(static_cast<T*>(problem.dest) + outer * problem.dest_outer_stride +
             window.first_row * problem.dest_row_stride),
        source(static_cast<const T*>(problem.source) + outer * problem.source_outer_stride),
        dest_stride(problem.dest_row_stride),
        source_stride(problem.source_row_stride),
        column_stride(problem.width == 1 ? 1 : problem.source_column_stride),
        width(problem.width),
        alpha(problem.alpha) {}

  T* dest;
  const T* source;
  int64_t dest_stride, source_stride, column_stride, width;
  Acc<T> alpha;
};

// Exactly N elements. Masked stores would serve too, but a later load cannot forward from one.
template <int N, class T>
LANEWISE_INLINE VecOf<Acc<T>, N> load_exactly(const T* from) {
  VecOf<Acc<T>, N> values;
  if constexpr (sizeof(T) > 2) {
    std::memcpy(&values, from, sizeof values);
#if defined(__AVX2__)
  } else if constexpr (N == 8) {
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    values = std::is_same_v<T, Float16>
                 ? _mm256_cvtph_ps(bits)
                 : (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16);
  } else if constexpr (N == 4) {
    const __m128i bits = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
    values = std::is_same_v<T, Float16> ? _mm_cvtph_ps(bits)
                                        : (__m128)_mm_unpacklo_epi16(_mm_setzero_si128(), bits);
#endif
  } else {
    values = VecOf<Acc<T>, N>{widen(from[0]), widen(from[1])};
  }
  return values;
}

// Adds the last `width` elements, fewer than 2N, in pieces of N, N/2, ... 1.
template <int N, class T>
LANEWISE_INLINE void add_tail(Acc<T>* sums, const T* row, int64_t width, Acc<T> alpha) {
  if constexpr (N == 1) {
    if (width & 1) *sums += alpha * widen(*row);
  } else {
    if (width & N) {
      const auto total = load_exactly<N>(sums) + alpha * load_exactly<N>(row);
      std::memcpy(sums, &total, sizeof total);
    }
    add_tail<N / 2>(sums + (width & N), row + (width & N), width, alpha);
  }
}

// The rows that a later entry will read and write. Fetching them a line at a time, in step with
// the arithmetic, keeps the memory system evenly busy.
template <class T, class U>
struct Coming {
  const T* source;
  const U* target;

  LANEWISE_INLINE void fetch(int64_t column) const {
    prefetch(source + column);
    prefetch(target + column);
  }
};

struct NothingComing {
  void fetch(int64_t) const {}
};

// sums += alpha * row, rounded once. Either side may be in half precision.
template <class S, class T, class Next = NothingComing>
LANEWISE_INLINE void add_row(S* sums, const T* row, int64_t width, Acc<T> alpha = 1,
                             Next coming = {}) {
  int64_t c = 0;
  for (; c + kLanes<T> <= width; c += kLanes<T>) {
    coming.fetch(c);
    store(sums + c, load(sums + c) + alpha * load(row + c));
  }
  if (c == width) return;
  coming.fetch(c);
  if constexpr (std::is_same_v<S, Acc<S>>) {
    add_tail<kLanes<T> / 2>(sums + c, row + c, width, alpha);
  } else {
    const int rest = width - c;
    store(sums + c, load(sums + c, rest) + alpha * load(row + c, rest), rest);
  }
}

// The same for a row that is transposed, or broadcast from one value.
template <class T>
void add_strided_row(Acc<T>* sums, const T* row, int64_t stride, int64_t width, Acc<T> alpha) {
  if (stride == 0) {
    const Acc<T> value = alpha * widen(*row);
    for (int64_t c = 0; c < width; ++c) sums[c] += value;
  } else {
    for (int64_t c = 0; c < width; ++c) sums[c] += alpha * widen(row[c * stride]);
  }
}

template <class T>
LANEWISE_INLINE void add_if_summed(T* dest, Acc<T> sum) {
  if (sum != 0 || !std::signbit(sum)) *dest = narrow<T>(widen(*dest) + sum);
}

// One bit for each lane that is not kNoSum.
template <class T>
LANEWISE_INLINE unsigned summed_lanes(Vec<T> sums) {
  using Bits = decltype(sums < sums);
  const Bits summed = (Bits)sums != (Bits)splat<T>(kNoSum);
#if defined(__AVX512F__)
  return sizeof(Acc<T>) == 8 ? _mm512_movepi64_mask((__m512i)summed)
                             : _mm512_movepi32_mask((__m512i)summed);
#elif defined(__AVX2__)
  return sizeof(Acc<T>) == 8 ? _mm256_movemask_pd((__m256d)summed)
                             : _mm256_movemask_ps((__m256)summed);
#else
  unsigned lanes = 0;
  for (int i = 0; i < kLanes<T>; ++i) lanes |= (summed[i] & 1) << i;
  return lanes;
#endif
}

// The same for a vector of sums.
template <class T>
LANEWISE_INLINE void add_if_summed(T* dest, Vec<T> sums) {
  const unsigned lanes = summed_lanes<T>(sums);
  const Vec<T> totals = load(dest) + sums;
#if defined(__AVX512F__)
  store_lanes(dest, totals, lanes);
#else
  // Which rows are named cannot be predicted, so unwanted stores go aside rather than branch.
  T aside[kLanes<T>];
  const auto to = [&](bool wanted) {
    return __builtin_expect_with_probability(wanted, true, 0.5) ? dest : aside;
  };
  if (((lanes + 1) & ((1u << kLanes<T>)-2)) == 0) return store(to(lanes), totals);  // All or none.
  T narrowed[kLanes<T>];
  store(narrowed, totals);
#pragma GCC unroll 8
  for (int i = 0; i < kLanes<T>; ++i) to(lanes >> i & 1)[i] = narrowed[i];
#endif
}

// For each set of eight lanes, the numbers of those that are in it, a byte each.
inline constexpr auto kLanesIn = [] {
  std::array<uint64_t, 256> table{};
  for (unsigned set = 0; set < table.size(); ++set) {
    for (uint64_t lane = 8; lane-- > 0;) {
      if (set >> lane & 1) table[set] = table[set] << 8 | lane;
    }
  }
  return table;
}();

// Where rows are shorter than a vector, the named ones are scattered among the lanes. With no cheap
// masked store, it is fastest to list them first. Returns how many values it has dealt with.
template <class T>
int64_t add_listed_sums(T* dest, const Acc<T>* sums, int64_t size) {
  constexpr int64_t kBlock = 256;  // So that a position fits in a byte.
  int64_t done = 0;
  for (; done + kBlock <= size; done += kBlock, dest += kBlock, sums += kBlock) {
    uint8_t named[kBlock + 8];
    int64_t found = 0;
    for (uint64_t c = 0; c < kBlock; c += kLanes<T>) {
      const unsigned lanes = summed_lanes<T>(load(sums + c));
      const uint64_t positions = kLanesIn[lanes] + c * 0x0101010101010101;
      std::memcpy(named + found, &positions, 8);
      found += std::popcount(lanes);
      prefetch(dest + c + 2 * kBlock);
    }
    if (found == kBlock) {
      add_row(dest, sums, kBlock);
      continue;
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < found; ++i) {
      const int c = named[i];
      dest[c] = narrow<T>(widen(dest[c]) + sums[c]);
    }
  }
  return done;
}

// Adds densely packed sums to the rows that have received any.
template <class T>
void add_summed_rows(T* dest, int64_t stride, const Acc<T>* sums, int64_t rows, int64_t width) {
  const bool mixed_lanes = width < kLanes<T>;
  if (stride == width) width *= std::exchange(rows, 1);
  for (; rows > 0; --rows, dest += stride, sums += width) {
    int64_t c = kVecBytes == 32 && mixed_lanes ? add_listed_sums(dest, sums, width) : 0;
    for (; c + kLanes<T> <= width; c += kLanes<T>) add_if_summed<T>(dest + c, load(sums + c));
    for (; c < width; ++c) add_if_summed<T>(dest + c, sums[c]);
  }
}

template <class T>
void add_rows_to_dest(const Slice<T>& slice, Range rows, const Acc<T>* sums) {
  add_summed_rows(slice.dest + rows.begin * slice.dest_stride, slice.dest_stride, sums, rows.size(),
                  slice.width);
}

// Cores that write to one cache line pass it back and forth, which costs more than the additions.
// So up to this many bytes of sums are kept on their task's stack, away from the next task's.
constexpr int64_t kStackSumsBytes = 8 << 10;

constexpr int64_t kMostAhead = 64;

// Rows to look ahead so that about 4 KiB are on their way.
template <class T>
int64_t prefetch_distance(int64_t width) {
  return std::clamp<int64_t>(4096 / (width * sizeof(T)), 1, kMostAhead);
}

}  // namespace lanewise::scatter::LANEWISE_ISA
