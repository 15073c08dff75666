// Reading and writing the operands of ALU instructions.
//
// A letter gives an operand's type. Integers: `s` has 16 bits, `b` 32, `q` 64, and `i` is a signed
// 64. Floats: `h` has 16 bits, `f` 32 and `d` 64. `-` is no operand.
#pragma once

#include "isa/numbers.h"
#include "machine/wave.h"

namespace cdna {

inline bool is_wide(char type) { return type == 'q' || type == 'i' || type == 'd'; }
inline bool is_half(char type) { return type == 'h' || type == 's'; }
inline bool is_float(char type) { return type == 'f' || type == 'd' || type == 'h'; }

inline u64 read_scalar(const Wave& wave, u32 operand, char type, u32 literal = 0) {
  constexpr u32 kLastPositive = 192, kLastNegative = 208, kFirstFloat = 240, kLastFloat = 248;
  constexpr u32 kSharedBase = 235, kPrivateBase = 237, kScc = 253;
  static constexpr double kFloats[] = {.5, -.5, 1, -1, 2, -2, 4, -4, 0.15915494309189532};
  if (type == '-') return 0;
  if (operand < kZero) return is_wide(type) ? wave.pair(operand) : wave.sgpr[operand];
  if (operand <= kLastNegative) {
    i64 n = operand <= kLastPositive ? i64(operand) - kZero : kLastPositive - i64(operand);
    return is_wide(type) ? n : u32(n);
  }
  if (operand >= kFirstFloat && operand <= kLastFloat) {
    double x = kFloats[operand - kFirstFloat];
    return is_wide(type) ? from_f64(x) : type == 'h' ? from_f16(x) : from_f32(x);
  }
  switch (operand) {
    case kLiteral:
      return type == 'd' ? u64(literal) << 32 : type == 'i' ? sign_extend(literal, 32) : literal;
    case kScc: return wave.scc;
    case kSharedBase: return is_wide(type) ? kLdsAperture : 0;
    case kPrivateBase: return is_wide(type) ? kScratchAperture : 0;
  }
  fail("unimplemented operand " + std::to_string(operand));
}

inline void read_lanes(const Wave& wave, u32 operand, char type, u32 literal, Lanes& out) {
  if (operand < kFirstVgpr) return out.fill(read_scalar(wave, operand, type, literal));
  const u32* low = wave.vgpr[operand - kFirstVgpr];
  const u32* high = wave.vgpr[operand - kFirstVgpr + 1];
  if (is_wide(type)) {
    EACH_LANE(l) out[l] = low[l] | u64(high[l]) << 32;
  } else {
    EACH_LANE(l) out[l] = low[l];
  }
}

inline void write_lanes(Wave& wave, u32 r, bool wide, const Lanes& in, u64 mask) {
  for (int part = 0; part <= wide; part++) {
    u32* to = wave.vgpr[r + part];
    if (mask == ~0ull) {
      EACH_LANE(l) to[l] = in[l] >> 32 * part;
    } else {
      EACH_LANE(l) to[l] = bit(mask, l) ? u32(in[l] >> 32 * part) : to[l];
    }
  }
}

}  // namespace cdna
