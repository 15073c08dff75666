// The arithmetic of the instructions that are more than one expression.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base.h"

namespace cdna {

// Registers hold bits. These read them as floats, and turn floats back into bits.
inline float f16(u64 x) { return std::bit_cast<_Float16>(u16(x)); }
inline float f32(u64 x) { return std::bit_cast<float>(u32(x)); }
inline double f64(u64 x) { return std::bit_cast<double>(x); }
inline u64 from_f16(double x) { return std::bit_cast<u16>(_Float16(x)); }
inline u64 from_f32(float x) { return std::bit_cast<u32>(x); }
inline u64 from_f64(double x) { return std::bit_cast<u64>(x); }
inline u64 from_bf16(float x) {
  u32 b = from_f32(x);
  return x != x ? (b >> 16) | 0x40 : (b + 0x7fff + bit(b, 16)) >> 16;
}

template <class T>
bool subnormal(T x) {
  return std::fpclassify(x) == FP_SUBNORMAL;
}
inline float flush(float x) { return subnormal(x) ? std::copysign(0.f, x) : x; }
inline bool signalling(float x) { return x != x && !bit(from_f32(x), 22); }
inline bool signalling(double x) { return x != x && !bit(from_f64(x), 51); }
inline int exponent(float x) { return bits(from_f32(x), 30, 23); }
inline int exponent(double x) { return bits(from_f64(x), 62, 52); }

// v_min and v_max in IEEE mode: a quiet NaN loses, and -0 is less than +0.
template <class T>
T extreme(T a, T b, bool most) {
  if (signalling(a) || signalling(b)) return a + b;
  if (a != a) return b;
  if (b != b) return a;
  if (a == b) return std::signbit(a) != most ? a : b;
  return (a > b) == most ? a : b;
}
template <class T>
T larger(T a, T b) {
  return extreme(a, b, true);
}
template <class T>
T smaller(T a, T b) {
  return extreme(a, b, false);
}
inline float larger_or_nan(float a, float b) { return a != a || b != b ? a + b : larger(a, b); }
inline float smaller_or_nan(float a, float b) { return a != a || b != b ? a + b : smaller(a, b); }
template <class T>
T median(T a, T b, T c) {
  return std::max(std::min(a, b), std::min(std::max(a, b), c));
}

// gfx90a's v_mad: it rounds twice, and has no subnormals.
inline u64 unfused_mad(u64 a, u64 b, u64 c) {
  return from_f32(flush(flush(flush(f32(a)) * flush(f32(b))) + flush(f32(c))));
}

// The transcendental unit has no subnormals, and promises only one unit in the last place.
// Reciprocals never come here, because integer division relies on their exact bits.
inline u64 approximate(double exact) {
  float x = flush(float(exact));
  if (!settings.ulp_error || !std::isnormal(x) || double(x) == exact) return from_f32(x);
  return from_f32(flush(std::nextafter(x, settings.ulp_error == 1 ? INFINITY : -INFINITY)));
}

template <class Integer>
u64 saturate(double x) {
  using Limits = std::numeric_limits<Integer>;
  if (x != x) return 0;
  return u32(Integer(std::clamp<double>(x, Limits::min(), Limits::max())));
}

template <class T>
T frexp_mantissa(T x) {
  int unused;
  return std::frexp(x, &unused);
}
template <class T>
int frexp_exponent(T x) {
  int power = 0;
  if (std::isfinite(x)) std::frexp(x, &power);
  return power;
}

// A division is v_div_scale, a reciprocal with Newton steps, v_div_fmas and v_div_fixup. The first
// scales operands away from the ends of the range, and tells the second so through `scaled`.
template <class T>
T div_scale(T x, T denominator, T numerator, u64& scaled) {
  constexpr bool wide = sizeof(T) == 8;
  const int step = wide ? 128 : 64;
  auto tiny = [](long double v) { return v != 0 && fabsl(v) < std::numeric_limits<T>::min(); };
  auto scale_only = [&](T operand, int by) {
    scaled = 1;
    return x == operand ? std::ldexp(x, by) : x;
  };
  scaled = 0;
  if (numerator == 0 || denominator == 0) return NAN;
  if (exponent(numerator) - exponent(denominator) >= (wide ? 768 : 96))
    return scale_only(denominator, step);
  if (subnormal(denominator)) return std::ldexp(x, step);
  bool tiny_inverse = tiny(1.0L / denominator);
  bool tiny_quotient = tiny((long double)numerator / denominator);
  if (tiny_inverse && tiny_quotient) return scale_only(denominator, -step);
  if (tiny_inverse) return std::ldexp(x, -step);
  if (tiny_quotient) return scale_only(numerator, step);
  return exponent(numerator) <= (wide ? 53 : 23) ? std::ldexp(x, step) : x;
}

template <class T>
T div_fmas(T a, T b, T c, bool scaled) {
  constexpr bool wide = sizeof(T) == 8;
  if (!scaled) return std::fma(a, b, c);
  int direction = exponent(c) > (wide ? 1023 : 127) ? 1 : -1;
  return T(ldexpl(fmal(a, b, c), direction * (wide ? 128 : 64)));
}

template <class T>
T div_fixup(T quotient, T denominator, T numerator) {
  T sign = std::signbit(denominator) != std::signbit(numerator) ? -1 : 1;
  if (numerator != numerator) return numerator + numerator;
  if (denominator != denominator) return denominator + denominator;
  if (denominator == 0 && numerator == 0) return -NAN;
  if (std::isinf(denominator) && std::isinf(numerator)) return -NAN;
  if (denominator == 0 || std::isinf(numerator)) return sign * INFINITY;
  if (std::isinf(denominator) || numerator == 0) return sign * 0;
  if (exponent(numerator) - exponent(denominator) < (sizeof(T) == 8 ? -1075 : -150))
    return sign * 0;
  return sign * (quotient != quotient ? T(INFINITY) : std::fabs(quotient));
}

// v_cmp_class's numbering: the two NaNs, then from minus infinity (2) up to plus infinity (9).
inline u32 float_class(u64 x, int width) {
  int mantissa = width == 16 ? 10 : width == 32 ? 23 : 52;
  u64 fraction = x & ((1ull << mantissa) - 1), all_ones = (1ull << (width - 1 - mantissa)) - 1;
  u64 power = x >> mantissa & all_ones;
  if (power == all_ones && fraction) return fraction >> (mantissa - 1);
  int size = power == all_ones ? 3 : power ? 2 : fraction ? 1 : 0;
  return bit(x, width - 1) ? 5 - size : 6 + size;
}

// Each selector byte picks one of eight bytes, a sign to spread (8 to 11), 0 (12) or 255.
inline u64 permute_bytes(u64 high, u64 low, u64 selectors) {
  u64 in = high << 32 | u32(low), out = 0;
  for (int i = 0; i < 4; i++) {
    u32 which = selectors >> 8 * i & 255;
    u64 byte = which < 8     ? in >> 8 * which & 255
               : which < 12  ? 255 * bit(in, 16 * (which - 8) + 15)
               : which == 12 ? 0
                             : 255;
    out |= byte << 8 * i;
  }
  return out;
}

// For a 32-bit sum or difference that was computed in 64 bits.
template <class Flag>
u64 with_carry(u64 exact, Flag& carry) {
  carry = exact >> 32 != 0;
  return exact;
}

inline u64 reverse_bits(u32 x) {
  u32 reversed = 0;
  for (int i = 0; i < 32; i++) reversed |= u32(bit(x, i)) << (31 - i);
  return reversed;
}

inline int leading_sign_bits(u32 x) {
  u32 differing = i32(x) < 0 ? ~x : x;
  return differing ? std::countl_zero(differing) : -1;
}

inline u64 bit_field(u64 x, u32 offset, u32 width, bool is_signed) {
  if (!width) return 0;
  u64 shifted = is_signed ? u64(i64(x) >> offset) : x >> offset;
  if (width >= 64) return shifted;
  return is_signed ? sign_extend(shifted, width) : shifted & ((1ull << width) - 1);
}

inline u64 by_truth_table(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int row = 0; row < 8; row++) {
    if (bit(table, row)) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

}  // namespace cdna
