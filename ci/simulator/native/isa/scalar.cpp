// The scalar unit: its arithmetic, and the flow of control.
#include <utility>

#include "isa/instruction.h"
#include "isa/operands.h"

namespace cdna {
namespace {

struct ScalarOp {
  // The result's type and then the sources', in the letters of operands.h.
  const char* types;
  u64 (*run)(u64 a, u64 b, u64 x, bool& scc);
};

u64 with_overflow(i64 exact, bool& scc) {
  scc = exact != i32(exact);
  return exact;
}

u64 with_nonzero(u64 result, bool& scc) {
  scc = result != 0;
  return result;
}

// An expression of the sources `a` and `b`, the old destination `x`, and the condition bit `scc`.
#define OP(name, types, ...)                                                   \
  {                                                                            \
    "s_" #name, {                                                              \
      types, [](u64 a, u64 b, u64 x, bool& scc) -> u64 { return __VA_ARGS__; } \
    }                                                                          \
  }
// These also set `scc` if the result is not zero.
#define NONZERO_32(name, ...) OP(name, "bbb", with_nonzero(u32(__VA_ARGS__), scc))
#define NONZERO_64(name, types, ...) OP(name, types, with_nonzero(__VA_ARGS__, scc))
#define LOGIC(name, ...) \
  NONZERO_32(name##_b32, __VA_ARGS__), NONZERO_64(name##_b64, "qqq", __VA_ARGS__)
#define COMPARE(name, is)                                                                         \
  OP(cmp_##name##_i32, "-bb", scc = i32(a) is i32(b)), OP(cmp_##name##_u32, "-bb", scc = a is b), \
      OP(cmpk_##name##_i32, "-bb", scc = i32(a) is i16(b)),                                       \
      OP(cmpk_##name##_u32, "-bb", scc = a is u16(b)), OP(cmp_##name##_u64, "-qq", scc = a is b)

const std::map<string, ScalarOp> kOps = {
    // Moves
    OP(mov_b32, "bb-", a),
    OP(mov_b64, "qq-", a),
    OP(movk_i32, "bbb", b),
    OP(cmov_b32, "bb-", scc ? a : x),
    OP(cmov_b64, "qq-", scc ? a : x),
    OP(cmovk_i32, "bbb", scc ? b : a),
    OP(cselect_b32, "bbb", scc ? a : b),
    OP(cselect_b64, "qqq", scc ? a : b),
    OP(brev_b32, "bb-", reverse_bits(a)),

    // Arithmetic
    OP(add_u32, "bbb", with_carry(a + b, scc)),
    OP(sub_u32, "bbb", with_carry(a - b, scc)),
    OP(addc_u32, "bbb", with_carry(a + b + scc, scc)),
    OP(subb_u32, "bbb", with_carry(a - b - scc, scc)),
    OP(add_i32, "bbb", with_overflow(i64(i32(a)) + i32(b), scc)),
    OP(sub_i32, "bbb", with_overflow(i64(i32(a)) - i32(b), scc)),
    OP(addk_i32, "bbb", with_overflow(i64(i32(a)) + i32(b), scc)),
    OP(mulk_i32, "bbb", a* b),
    OP(mul_i32, "bbb", a* b),
    OP(mul_hi_u32, "bbb", a* b >> 32),
    OP(mul_hi_i32, "bbb", sign_extend(a, 32) * sign_extend(b, 32) >> 32),
    OP(min_i32, "bbb", (scc = i32(a) < i32(b)) ? a : b),
    OP(max_i32, "bbb", (scc = i32(a) >= i32(b)) ? a : b),
    OP(min_u32, "bbb", (scc = a < b) ? a : b),
    OP(max_u32, "bbb", (scc = a >= b) ? a : b),

    // Logic, shifts and bit fields
    LOGIC(and, a& b),
    LOGIC(or, a | b),
    LOGIC(xor, a ^ b),
    LOGIC(andn2, a & ~b),
    LOGIC(orn2, a | ~b),
    LOGIC(nand, ~(a& b)),
    LOGIC(nor, ~(a | b)),
    LOGIC(xnor, ~(a ^ b)),
    LOGIC(not, ~a),
    LOGIC(andn1, ~a& b),
    LOGIC(orn1, ~a | b),
    NONZERO_32(lshl_b32, a << (b & 31)),
    NONZERO_32(lshr_b32, a >> (b & 31)),
    NONZERO_32(ashr_i32, i32(a) >> (b & 31)),
    NONZERO_32(abs_i32, std::abs(sign_extend(a, 32))),
    NONZERO_64(lshl_b64, "qqb", a << (b & 63)),
    NONZERO_64(lshr_b64, "qqb", a >> (b & 63)),
    NONZERO_64(ashr_i64, "qib", i64(a) >> (b & 63)),
    NONZERO_32(bfe_u32, bit_field(a, b & 31, b >> 16 & 127, false)),
    NONZERO_32(bfe_i32, bit_field(sign_extend(a, 32), b & 31, b >> 16 & 127, true)),
    NONZERO_64(bfe_u64, "qqb", bit_field(a, b & 63, b >> 16 & 127, false)),
    NONZERO_64(bfe_i64, "qib", bit_field(a, b & 63, b >> 16 & 127, true)),
    OP(bfm_b32, "bbb", ((1ull << (a & 31)) - 1) << (b & 31)),
    OP(bfm_b64, "qbb", ((1ull << (a & 63)) - 1) << (b & 63)),
    NONZERO_32(bcnt1_i32_b32, std::popcount(a)),
    NONZERO_64(bcnt1_i32_b64, "bq-", std::popcount(a)),
    OP(ff1_i32_b32, "bb-", a ? std::countr_zero(a) : -1),
    OP(ff1_i32_b64, "bq-", a ? std::countr_zero(a) : -1),
    OP(flbit_i32_b32, "bb-", a ? std::countl_zero(u32(a)) : -1),
    OP(flbit_i32_b64, "bq-", a ? std::countl_zero(a) : -1),
    OP(flbit_i32, "bb-", leading_sign_bits(a)),
    OP(sext_i32_i8, "bb-", sign_extend(a, 8)),
    OP(sext_i32_i16, "bb-", sign_extend(a, 16)),
    OP(bitset0_b32, "bb-", x & ~(1ull << (a & 31))),
    OP(bitset1_b32, "bb-", x | 1ull << (a & 31)),
    OP(lshl1_add_u32, "bbb", with_carry(a * 2 + b, scc)),
    OP(lshl2_add_u32, "bbb", with_carry(a * 4 + b, scc)),
    OP(lshl3_add_u32, "bbb", with_carry(a * 8 + b, scc)),
    OP(lshl4_add_u32, "bbb", with_carry(a * 16 + b, scc)),
    OP(pack_ll_b32_b16, "bbb", u16(a) | b << 16),
    OP(pack_lh_b32_b16, "bbb", u16(a) | (b & 0xffff0000)),
    OP(pack_hh_b32_b16, "bbb", a >> 16 | (b & 0xffff0000)),

    // Comparisons
    COMPARE(eq, ==),
    COMPARE(lg, !=),
    COMPARE(gt, >),
    COMPARE(ge, >=),
    COMPARE(lt, <),
    COMPARE(le, <=),
    OP(bitcmp0_b32, "-bb", scc = !(a >> (b & 31) & 1)),
    OP(bitcmp1_b32, "-bb", scc = a >> (b & 31) & 1),
    OP(bitcmp0_b64, "-qb", scc = !(a >> (b & 63) & 1)),
    OP(bitcmp1_b64, "-qb", scc = a >> (b & 63) & 1),
};

}  // namespace

Step decode_scalar(string name, u32 dest, u32 a, u32 b, u32 literal) {
  if (name == "s_getpc_b64") return [=](Wave& wave) { wave.set_pair(dest, wave.pc); };
  if (name == "s_setpc_b64") return [=](Wave& wave) { wave.pc = wave.pair(a); };
  if (name == "s_swappc_b64") {
    return [=](Wave& wave) { wave.set_pair(dest, std::exchange(wave.pc, wave.pair(a))); };
  }
  if (const string suffix = "_saveexec"; has(name, suffix.c_str())) {
    const ScalarOp op = look_up(kOps, name.erase(name.find(suffix), suffix.size()));
    return [=](Wave& wave) {
      u64 old = wave.exec(), next = op.run(read_scalar(wave, a, 'q', literal), old, 0, wave.scc);
      wave.set_pair(dest, old);
      wave.set_pair(kExec, next);
    };
  }
  const ScalarOp op = look_up(kOps, name);
  return [=](Wave& wave) {
    u64 result = op.run(read_scalar(wave, a, op.types[1], literal),
                        read_scalar(wave, b, op.types[2], literal),
                        read_scalar(wave, dest, op.types[0]), wave.scc);
    if (op.types[0] == 'q') wave.set_pair(dest, result);
    if (op.types[0] == 'b') wave.sgpr[dest] = result;
  };
}

Step decode_control(const string& name, u16 immediate) {
  // Memory answers at once here, so a missing s_waitcnt goes unnoticed.
  if (name == "s_waitcnt" || name == "s_nop" || name == "s_setprio" || name == "s_sleep")
    return [](Wave&) {};
  if (name == "s_endpgm") return [](Wave& wave) { wave.ended = true; };
  if (name == "s_barrier") return [](Wave& wave) { wave.at_barrier = true; };

  static const std::map<string, bool (*)(Wave&)> kBranches = {
      {"s_branch", [](Wave&) { return true; }},
      {"s_cbranch_scc0", [](Wave& wave) { return !wave.scc; }},
      {"s_cbranch_scc1", [](Wave& wave) { return wave.scc; }},
      {"s_cbranch_vccz", [](Wave& wave) { return wave.pair(kVcc) == 0; }},
      {"s_cbranch_vccnz", [](Wave& wave) { return wave.pair(kVcc) != 0; }},
      {"s_cbranch_execz", [](Wave& wave) { return wave.exec() == 0; }},
      {"s_cbranch_execnz", [](Wave& wave) { return wave.exec() != 0; }},
  };
  return [taken = look_up(kBranches, name), offset = 4 * i16(immediate)](Wave& wave) {
    if (taken(wave)) wave.pc += offset;
  };
}

}  // namespace cdna
