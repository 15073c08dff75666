// Vector exp and log, over the ranges that a softmax needs. A is float or double.
#pragma once

#include <limits>
#include <numbers>

#include "base/vec.h"

namespace lanewise::LANEWISE_ISA {

// Unsigned integers as wide as A, and a vector of them.
template <class A>
using UnsignedOf = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
template <class A>
using BitsOf = VecOf<UnsignedOf<A>, kLanes<A>>;

template <class A>
constexpr int kFractionBits = std::numeric_limits<A>::digits - 1;

// Adding this to a small number rounds it to an integer, which lands in the low bits.
template <class A>
constexpr A kRounder = 1.5 * (uint64_t{1} << kFractionBits<A>);

// A NaN in `candidate` is passed over.
template <class V>
LANEWISE_INLINE V larger(V best, V candidate) {
  return candidate > best ? candidate : best;
}

template <class V>
LANEWISE_INLINE auto max_lanes(V values) {
  using E = std::remove_reference_t<decltype(values[0])>;
  constexpr int kCount = sizeof(V) / sizeof(E);
  if constexpr (kCount == 2) {
    return larger<E>(values[0], values[1]);
  } else {
    VecOf<E, kCount / 2> halves[2];
    std::memcpy(halves, &values, sizeof values);
    return max_lanes(larger(halves[0], halves[1]));
  }
}

// 0, 1, 2, ...
template <class A>
LANEWISE_INLINE BitsOf<A> lane_numbers() {
  static constexpr UnsignedOf<A> kNumbers[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};
  BitsOf<A> numbers;
  std::memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

// Terms `kFrom` to `kLast` of exp's Taylor series, over r^kFrom.
template <class A, int kLast, int kFrom = 0>
LANEWISE_INLINE Vec<A> exp_series(Vec<A> r, double coefficient = 1) {
  if constexpr (kFrom == kLast) {
    return splat<A>(coefficient);
  } else {
    return exp_series<A, kLast, kFrom + 1>(r, coefficient / (kFrom + 1)) * r + A(coefficient);
  }
}

// exp(x) for x <= 0 or NaN, within about one unit in the last place. What would be subnormal is 0.
template <class A>
LANEWISE_INLINE Vec<A> exp_nonpositive(Vec<A> x) {
  constexpr bool kSingle = sizeof(A) == 4;
  constexpr A kBiasedRounder = kRounder<A> + (std::numeric_limits<A>::max_exponent - 1);
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr A kLn2High = 0.693145751953125, kLn2Low = 1.42860682030941723212e-6;
  constexpr A kUnderflow = kSingle ? -87 : -708;

  // exp(x) = 2^n exp(r), where |r| <= ln 2 / 2.
  const Vec<A> biased = x * std::numbers::log2e_v<A> + kBiasedRounder;
  const Vec<A> n = biased - kBiasedRounder;
  const Vec<A> r = x - n * kLn2High - n * kLn2Low;
  const auto power = (Vec<A>)((BitsOf<A>)biased << kFractionBits<A>);
  return x < kUnderflow ? Vec<A>{} : exp_series<A, (kSingle ? 7 : 13)>(r) * power;
}

// log(x) for finite x >= 1, and NaN for zero and for NaN.
template <class A>
LANEWISE_INLINE Vec<A> log_of_sum(Vec<A> x) {
  using Bits = BitsOf<A>;
  // x = 2^n m, where m is within a factor of sqrt 2 of 1, and log m = 2 atanh((m - 1) / (m + 1)).
  const Bits n = ((Bits)x - (Bits)splat<A>(std::numbers::sqrt2_v<A> / 2)) >> kFractionBits<A>;
  const auto m = (Vec<A>)((Bits)x - (n << kFractionBits<A>));
  const Vec<A> exponent = (Vec<A>)(n + (Bits)splat<A>(kRounder<A>)) - kRounder<A>;
  const Vec<A> z = (m - 1) / (m + 1);
  Vec<A> series{};
#pragma GCC unroll 16
  for (int odd = sizeof(A) == 4 ? 9 : 21; odd > 0; odd -= 2) series = series * (z * z) + A(2) / odd;
  const Vec<A> result = exponent * std::numbers::ln2_v<A> + z * series;
  return x > 0 ? result : splat<A>(std::numeric_limits<A>::quiet_NaN());
}

}  // namespace lanewise::LANEWISE_ISA
