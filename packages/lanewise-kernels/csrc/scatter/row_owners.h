// For few repeats, or many outer slices: each task owns a range of rows in one slice, and picks
// out the entries that fall in it. float32 and float64 sum in the destination itself.
#pragma once

#include "base/memory.h"
#include "scatter/in_order.h"

namespace lanewise::scatter::LANEWISE_ISA {

// Row ranges that receive about equal shares of a sample of the keys.
inline std::vector<int64_t> owner_boundaries(const Key* keys, int64_t count, int64_t rows,
                                             int64_t owners) {
  std::vector<int64_t> boundaries(owners + 1, rows);
  boundaries[0] = 0;
  if (owners == 1) return boundaries;
  std::vector<Key> sample(std::clamp<int64_t>(count / 256, 1, 1024));
  for (size_t i = 0; i < sample.size(); ++i) sample[i] = keys[count * i / sample.size()];
  for (int64_t owner = 1; owner < owners; ++owner) {
    const auto quantile = sample.begin() + sample.size() * owner / owners;
    std::nth_element(sample.begin(), quantile, sample.end());
    boundaries[owner] = *quantile;
  }
  return boundaries;
}

// Keeps the keys within `rows`, made relative to it, with their offsets. Returns how many.
inline int64_t select_owned(const Key* keys, int64_t size, Range rows, Key* kept,
                            uint32_t* offsets) {
  const Key first = rows.begin, span = rows.size();
  int64_t i = 0, found = 0;
#if defined(__AVX512F__)
  FloatBits lane_offsets{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  for (; i + 16 <= size; i += 16, lane_offsets += 16) {
    prefetch_stream(keys + i);
    const __m512i relative = (__m512i)((FloatBits)_mm512_loadu_si512(keys + i) - first);
    const __mmask16 owned = _mm512_cmplt_epu32_mask(relative, _mm512_set1_epi32(span));
    // Compressing to a register and storing it is far faster on Zen 4 than a compressing store.
    _mm512_storeu_si512(kept + found, _mm512_maskz_compress_epi32(owned, relative));
    _mm512_storeu_si512(offsets + found, _mm512_maskz_compress_epi32(owned, (__m512i)lane_offsets));
    found += std::popcount(owned);
  }
#elif defined(__AVX2__)
  for (; i + 8 <= size; i += 8) {
    prefetch_stream(keys + i);
    const FloatBits relative = (FloatBits)_mm256_loadu_si256((const __m256i*)(keys + i)) - first;
    const unsigned owned = _mm256_movemask_ps((__m256)(relative < span));
    const __m256i lanes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)&kLanesIn[owned]));
    _mm256_storeu_si256((__m256i*)(kept + found),
                        _mm256_permutevar8x32_epi32((__m256i)relative, lanes));
    _mm256_storeu_si256((__m256i*)(offsets + found), (__m256i)((FloatBits)lanes + uint32_t(i)));
    found += std::popcount(owned);
  }
#endif
  for (; i < size; ++i) {
    const Key relative = keys[i] - first;
    kept[found] = relative;
    offsets[found] = i;
    found += relative < span;
  }
  return found;
}

template <class T>
void sum_by_row_owners(const Problem& problem, Window window, const Plan& plan) {
  const int64_t count = problem.count, width = problem.width, owners = plan.parts;
  const Scratch<Key> keys(count);
  const bool any_dropped = KeyReader(problem, window).read_all(keys.data(), plan.team);
  const auto boundaries = owner_boundaries(keys.data(), count, window.rows, owners);

  const auto add_owned = [&](const Slice<T>& slice, Range rows, Sums<T> sums) {
    if (rows.size() == window.rows && !any_dropped) {
      return add_in_order<false>(slice, sums, {keys.data(), nullptr, 0, count});
    }
    constexpr int64_t kBlock = 4096;
    Key kept[kBlock];
    uint32_t offsets[kBlock];
    for (int64_t begin = 0; begin < count; begin += kBlock) {
      const int64_t size = std::min(kBlock, count - begin);
      const int64_t found = select_owned(&keys[begin], size, rows, kept, offsets);
      if (found == size) {
        add_in_order<false>(slice, sums, {kept, nullptr, begin, found});
      } else {
        add_in_order<true>(slice, sums, {kept, offsets, begin, found});
      }
    }
  };

  // Half precision needs float32 sums: for each worker's slice, or for all where owners share one.
  constexpr bool kInPlace = std::is_same_v<T, Acc<T>>;
  const int64_t buffers =
      std::min<int64_t>(owners > 1 ? problem.outer : plan.team.threads, problem.outer);
  const Scratch<Acc<T>> wide(kInPlace ? 0 : buffers * window.rows * width);
  parallel_for(plan.team, problem.outer * owners, [&](int64_t task, int worker) {
    const int64_t outer = task / owners, owner = task % owners;
    const Slice<T> slice(problem, window, outer);
    const Range rows{boundaries[owner], boundaries[owner + 1]};
    if (rows.size() == 0) return;
    const auto add_to = [&](Acc<T>* data, int64_t stride) {
      with_unshared_sums<T>(data, rows.size(), width, stride, count / owners,
                            [&](Sums<T> sums) { add_owned(slice, rows, sums); });
    };
    if constexpr (kInPlace) {
      add_to(slice.dest + rows.begin * slice.dest_stride, slice.dest_stride);
    } else {
      Acc<T>* sums = &wide[((owners > 1 ? outer : worker) * window.rows + rows.begin) * width];
      std::fill_n(sums, rows.size() * width, kNoSum);
      add_to(sums, width);
      add_rows_to_dest(slice, rows, sums);
    }
  });
}

}  // namespace lanewise::scatter::LANEWISE_ISA
