// Vectors of the accumulation type, and conversion to and from the element types.
//
// These are the compiler's own vector types, so +, *, comparisons, ?: and [] work on them.
// Include this only from a `*_kernel.cpp`.
#pragma once

#include <bit>
#include <cstring>

#include "base/dtype.h"
#include "base/prefetch.h"

#if defined(__AVX2__)
// GCC 12 warns about the undefined vectors inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define LANEWISE_INLINE inline __attribute__((always_inline))

namespace lanewise::LANEWISE_ISA {

#if defined(__AVX512F__)
constexpr int kVecBytes = 64;
#elif defined(__AVX2__)
constexpr int kVecBytes = 32;
#else
constexpr int kVecBytes = 16;
#endif

template <class E, int N>
struct VecType {
  typedef E type __attribute__((vector_size(N * sizeof(E))));
};
template <class E, int N>
using VecOf = typename VecType<E, N>::type;

// Elements of type T in one vector, and that vector.
template <class T>
constexpr int kLanes = kVecBytes / sizeof(Acc<T>);
template <class T>
using Vec = VecOf<Acc<T>, kLanes<T>>;

using FloatBits = VecOf<uint32_t, kLanes<float>>;
using HalfBits = VecOf<uint16_t, kLanes<float>>;

template <class T>
LANEWISE_INLINE Vec<T> splat(Acc<T> value) {
  return value - Vec<T>{};  // Subtracting zero keeps the sign of -0.0.
}

// Rounds to nearest even, leaving the result in the low half. B is uint32_t or FloatBits.
template <class B>
LANEWISE_INLINE B round_to_bfloat16(B bits) {
  const B rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return (bits & 0x7fffffff) > 0x7f800000 ? (bits >> 16) | 0x40 : rounded;
}

LANEWISE_INLINE float widen(float value) { return value; }
LANEWISE_INLINE double widen(double value) { return value; }
LANEWISE_INLINE float widen(BFloat16 value) {
  return std::bit_cast<float>(uint32_t{value.bits} << 16);
}
LANEWISE_INLINE float widen(Float16 value) {
#if defined(__F16C__)
  return _cvtsh_ss(value.bits);
#else
  const uint32_t sign = (value.bits & 0x8000u) << 16, magnitude = value.bits & 0x7fffu;
  const uint32_t bits = magnitude >= 0x7c00  ? (magnitude << 13) | 0x7f800000
                        : magnitude >= 0x400 ? (magnitude << 13) + (112u << 23)
                                             : std::bit_cast<uint32_t>(magnitude * 0x1p-24f);
  return std::bit_cast<float>(sign | bits);
#endif
}

LANEWISE_INLINE uint16_t round_to_float16(float value) {
#if defined(__F16C__)
  return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#else
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000, magnitude = bits & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= 0x47800000) return sign | 0x7c00;
  if (magnitude < 0x38800000) {
    // Floats just above 0.5 are 2^-24 apart, as float16's subnormals are: the addition rounds.
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000);
  }
  return sign | ((magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13);
#endif
}

template <class T>
LANEWISE_INLINE T narrow(Acc<T> value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>(round_to_bfloat16(std::bit_cast<uint32_t>(value)))};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {round_to_float16(value)};
  } else {
    return value;
  }
}

// One vector's elements as they lie in memory.
template <class T>
using Packed = std::conditional_t<sizeof(T) == 2, HalfBits, Vec<T>>;

template <class T>
LANEWISE_INLINE Vec<T> unpack(Packed<T> packed) {
  if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX512F__)
    return (Vec<T>)((FloatBits)_mm512_cvtepu16_epi32((__m256i)packed) << 16);
#elif defined(__AVX2__)
    return (Vec<T>)((FloatBits)_mm256_cvtepu16_epi32((__m128i)packed) << 16);
#else
    return (Vec<T>)(__builtin_convertvector(packed, FloatBits) << 16);
#endif
  } else if constexpr (std::is_same_v<T, Float16>) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)packed);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)packed);
#else
    Vec<T> values{};
    for (int i = 0; i < kLanes<T>; ++i) values[i] = widen(Float16{packed[i]});
    return values;
#endif
  } else {
    return packed;
  }
}

template <class T>
LANEWISE_INLINE Packed<T> pack(Vec<T> values) {
  if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // Half the instructions of the general form, which AVX2 lacks a comparison and a narrowing for.
    const auto bits = (FloatBits)values;
    const FloatBits rounded = bits + 0x7fff + ((bits >> 16) & 1);
    const auto words = (__m256i)((values != values ? bits | 0x400000 : rounded) >> 16);
    return (HalfBits)_mm_packus_epi32(_mm256_castsi256_si128(words),
                                      _mm256_extracti128_si256(words, 1));
#else
    return __builtin_convertvector(round_to_bfloat16((FloatBits)values), HalfBits);
#endif
  } else if constexpr (std::is_same_v<T, Float16>) {
#if defined(__AVX512F__)
    return (HalfBits)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (HalfBits)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
    HalfBits packed{};
    for (int i = 0; i < kLanes<T>; ++i) packed[i] = round_to_float16(values[i]);
    return packed;
#endif
  } else {
    return values;
  }
}

template <class T>
LANEWISE_INLINE Vec<T> load(const T* from) {
  Packed<T> packed;
  std::memcpy(&packed, from, sizeof packed);
  return unpack<T>(packed);
}

template <class T>
LANEWISE_INLINE void store(T* to, Vec<T> values) {
  const Packed<T> packed = pack<T>(values);
  std::memcpy(to, &packed, sizeof packed);
}

// Reads only the first `count` elements (0 to kLanes); the other lanes are zero. Lanes that are
// masked off still wait for their cache line, so half a vector is used where it will do.
template <class T>
LANEWISE_INLINE Vec<T> load(const T* from, int count) {
#if defined(__AVX512F__)
  const unsigned mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 2) {
    return unpack<T>((HalfBits)(count > 8
                                    ? _mm256_maskz_loadu_epi16(mask, from)
                                    : _mm256_zextsi128_si256(_mm_maskz_loadu_epi16(mask, from))));
  } else if constexpr (sizeof(T) == 4) {
    return count > 8 ? _mm512_maskz_loadu_ps(mask, from)
                     : _mm512_zextps256_ps512(_mm256_maskz_loadu_ps(mask, from));
  } else {
    return _mm512_maskz_loadu_pd(mask, from);
  }
#elif defined(__AVX2__)
  using Words = VecOf<int32_t, 8>;
  const int words = count * sizeof(T) / 4;
  const auto mask = (__m256i)(Words{0, 1, 2, 3, 4, 5, 6, 7} < words);
  const int* start = reinterpret_cast<const int*>(from);
  if constexpr (sizeof(T) == 2) {
    auto bits = (HalfBits)_mm_maskload_epi32(start, _mm256_castsi256_si128(mask));
    if (count & 1) {
      const auto last = HalfBits{0, 1, 2, 3, 4, 5, 6, 7} == uint16_t(count - 1);
      bits |= (HalfBits)last & from[count - 1].bits;
    }
    return unpack<T>(bits);
  } else {
    return (Vec<T>)_mm256_maskload_epi32(start, mask);
  }
#else
  T padded[kLanes<T>] = {};
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i < count) padded[i] = from[i];
  }
  return load(padded);
#endif
}

#if defined(__AVX512F__)
// Writes only the lanes that have a bit in `mask`.
template <class T>
LANEWISE_INLINE void store_lanes(T* to, Vec<T> values, unsigned mask) {
  if constexpr (sizeof(T) == 2) {
    _mm256_mask_storeu_epi16(to, mask, (__m256i)pack<T>(values));
  } else if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, mask, values);
  } else {
    _mm512_mask_storeu_pd(to, mask, values);
  }
}
#endif

// Writes only the first `count` elements (0 to kLanes).
template <class T>
LANEWISE_INLINE void store(T* to, Vec<T> values, int count) {
#if defined(__AVX512F__)
  const unsigned mask = (1u << count) - 1;
  if (sizeof(T) == 8 || count > 8) {
    store_lanes(to, values, mask);
  } else if constexpr (sizeof(T) == 2) {
    _mm_mask_storeu_epi16(to, mask, _mm256_castsi256_si128((__m256i)pack<T>(values)));
  } else if constexpr (sizeof(T) == 4) {
    _mm256_mask_storeu_ps(to, mask, _mm512_castps512_ps256(values));
  }
#else
  T padded[kLanes<T>];
  store(padded, values);
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i < count) to[i] = padded[i];
  }
#endif
}

// Adds the lanes in a fixed tree.
template <class V>
LANEWISE_INLINE auto sum_lanes(V values) {
  using E = std::remove_reference_t<decltype(values[0])>;
  constexpr int kCount = sizeof(V) / sizeof(E);
  if constexpr (kCount == 2) {
    return values[0] + values[1];
  } else {
    VecOf<E, kCount / 2> halves[2];
    std::memcpy(halves, &values, sizeof values);
    return sum_lanes(halves[0] + halves[1]);
  }
}

}  // namespace lanewise::LANEWISE_ISA
