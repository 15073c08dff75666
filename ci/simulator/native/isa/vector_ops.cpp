// What each vector ALU instruction computes, for one lane.
#include "isa/instruction.h"
#include "isa/numbers.h"

namespace cdna {
namespace {

// An expression of the sources `a`, `b` and `c`. `x` is what else the instruction reads: its old
// destination, the lane's carry or a truth table. `carry` is the lane's bit of the mask written.
#define OP(name, types, ...)                                                                  \
  {                                                                                           \
    "v_" #name, {                                                                             \
      types, [](const u64* __restrict as, const u64* __restrict bs, const u64* __restrict cs, \
                const u64* __restrict xs, u64* __restrict results, u64* __restrict carries) { \
        EACH_LANE(lane) {                                                                     \
          [[maybe_unused]] u64 a = as[lane], b = bs[lane], c = cs[lane], x = xs[lane];        \
          [[maybe_unused]] u64& carry = carries[lane];                                        \
          results[lane] = (__VA_ARGS__);                                                      \
        }                                                                                     \
      }                                                                                       \
    }                                                                                         \
  }

const std::map<string, VectorOp> kOps = {
    // Moves
    OP(mov_b32, "bb--", a),
    OP(mov_b64, "qq--", a),
    OP(not_b32, "bb--", ~a),
    OP(bfrev_b32, "bb--", reverse_bits(a)),
    OP(cndmask_b32, "fff-", x ? b : a),

    // Conversions and rounding
    OP(cvt_f32_i32, "fb--", from_f32(i32(a))),
    OP(cvt_f32_u32, "fb--", from_f32(u32(a))),
    OP(cvt_f64_i32, "db--", from_f64(i32(a))),
    OP(cvt_f64_u32, "db--", from_f64(u32(a))),
    OP(cvt_i32_f32, "bf--", saturate<i32>(f32(a))),
    OP(cvt_u32_f32, "bf--", saturate<u32>(f32(a))),
    OP(cvt_i32_f64, "bd--", saturate<i32>(f64(a))),
    OP(cvt_u32_f64, "bd--", saturate<u32>(f64(a))),
    OP(cvt_f16_f32, "hf--", from_f16(f32(a))),
    OP(cvt_f32_f16, "fh--", from_f32(f16(a))),
    OP(cvt_f32_f64, "fd--", from_f32(f64(a))),
    OP(cvt_f64_f32, "df--", from_f64(f32(a))),
    OP(cvt_f32_bf16, "fs--", a << 16),
    OP(cvt_pk_bf16_f32, "bff-", from_bf16(f32(a)) | from_bf16(f32(b)) << 16),
    OP(cvt_pk_f16_f32, "bff-", from_f16(f32(a)) | from_f16(f32(b)) << 16),
    OP(cvt_f32_ubyte0, "fb--", from_f32(a & 255)),
    OP(cvt_f32_ubyte1, "fb--", from_f32(a >> 8 & 255)),
    OP(cvt_f32_ubyte2, "fb--", from_f32(a >> 16 & 255)),
    OP(cvt_f32_ubyte3, "fb--", from_f32(a >> 24 & 255)),
    OP(pack_b32_f16, "bhh-", u16(a) | b << 16),
    OP(trunc_f32, "ff--", from_f32(truncf(f32(a)))),
    OP(floor_f32, "ff--", from_f32(floorf(f32(a)))),
    OP(ceil_f32, "ff--", from_f32(ceilf(f32(a)))),
    OP(rndne_f32, "ff--", from_f32(rintf(f32(a)))),
    OP(trunc_f64, "dd--", from_f64(trunc(f64(a)))),
    OP(floor_f64, "dd--", from_f64(floor(f64(a)))),
    OP(ceil_f64, "dd--", from_f64(ceil(f64(a)))),
    OP(rndne_f64, "dd--", from_f64(rint(f64(a)))),

    // Transcendentals and exponents
    OP(exp_f32, "ff--", approximate(exp2(double(flush(f32(a)))))),
    OP(log_f32, "ff--", approximate(log2(double(flush(f32(a)))))),
    OP(rcp_f32, "ff--", from_f32(flush(1.f / flush(f32(a))))),
    OP(rcp_iflag_f32, "ff--", from_f32(flush(1.f / flush(f32(a))))),
    OP(sqrt_f32, "ff--", approximate(sqrt(double(flush(f32(a)))))),
    OP(rsq_f32, "ff--", approximate(1 / sqrt(double(flush(f32(a)))))),
    OP(rcp_f64, "dd--", from_f64(1 / f64(a))),
    OP(rsq_f64, "dd--", from_f64(1 / sqrt(f64(a)))),
    OP(frexp_mant_f32, "ff--", from_f32(frexp_mantissa(f32(a)))),
    OP(frexp_exp_i32_f32, "bf--", frexp_exponent(f32(a))),
    OP(frexp_mant_f64, "dd--", from_f64(frexp_mantissa(f64(a)))),
    OP(frexp_exp_i32_f64, "bd--", frexp_exponent(f64(a))),
    OP(ldexp_f32, "ffb-", from_f32(ldexpf(f32(a), i32(b)))),
    OP(ldexp_f64, "ddb-", from_f64(ldexp(f64(a), i32(b)))),

    // Counting bits
    OP(ffbh_u32, "bb--", u32(a) ? std::countl_zero(u32(a)) : -1),
    OP(ffbl_b32, "bb--", u32(a) ? std::countr_zero(u32(a)) : -1),
    OP(ffbh_i32, "bb--", leading_sign_bits(a)),
    OP(bcnt_u32_b32, "bbb-", std::popcount(u32(a)) + b),

    // float32
    OP(add_f32, "fff-", from_f32(f32(a) + f32(b))),
    OP(sub_f32, "fff-", from_f32(f32(a) - f32(b))),
    OP(subrev_f32, "fff-", from_f32(f32(b) - f32(a))),
    OP(mul_f32, "fff-", from_f32(f32(a) * f32(b))),
    OP(fma_f32, "ffff", from_f32(fmaf(f32(a), f32(b), f32(c)))),
    OP(fmac_f32, "fff-", from_f32(fmaf(f32(a), f32(b), f32(x)))),
    OP(fmamk_f32, "ffff", from_f32(fmaf(f32(a), f32(c), f32(b)))),
    OP(fmaak_f32, "ffff", from_f32(fmaf(f32(a), f32(b), f32(c)))),
    OP(mad_f32, "ffff", unfused_mad(a, b, c)),
    OP(mac_f32, "fff-", unfused_mad(a, b, x)),
    OP(madmk_f32, "ffff", unfused_mad(a, c, b)),
    OP(madak_f32, "ffff", unfused_mad(a, b, c)),
    OP(min_f32, "fff-", from_f32(smaller(f32(a), f32(b)))),
    OP(max_f32, "fff-", from_f32(larger(f32(a), f32(b)))),
    OP(min3_f32, "ffff", from_f32(smaller(smaller(f32(a), f32(b)), f32(c)))),
    OP(max3_f32, "ffff", from_f32(larger(larger(f32(a), f32(b)), f32(c)))),
    OP(minimum3_f32, "ffff", from_f32(smaller_or_nan(smaller_or_nan(f32(a), f32(b)), f32(c)))),
    OP(maximum3_f32, "ffff", from_f32(larger_or_nan(larger_or_nan(f32(a), f32(b)), f32(c)))),

    // float64
    OP(add_f64, "ddd-", from_f64(f64(a) + f64(b))),
    OP(mul_f64, "ddd-", from_f64(f64(a) * f64(b))),
    OP(fma_f64, "dddd", from_f64(fma(f64(a), f64(b), f64(c)))),
    OP(fmac_f64, "ddd-", from_f64(fma(f64(a), f64(b), f64(x)))),
    OP(min_f64, "ddd-", from_f64(smaller(f64(a), f64(b)))),
    OP(max_f64, "ddd-", from_f64(larger(f64(a), f64(b)))),

    // float16, mostly
    OP(add_f16, "hhh-", from_f16(double(f16(a)) + f16(b))),
    OP(sub_f16, "hhh-", from_f16(double(f16(a)) - f16(b))),
    OP(mul_f16, "hhh-", from_f16(double(f16(a)) * f16(b))),
    OP(fma_f16, "hhhh", from_f16(fma(f16(a), f16(b), double(f16(c))))),
    OP(subrev_f16, "hhh-", from_f16(double(f16(b)) - f16(a))),
    OP(fract_f32, "ff--", from_f32(std::min(f32(a) - floorf(f32(a)), 0x1.fffffep-1f))),
    OP(cvt_f16_u16, "hs--", from_f16(a)),
    OP(cvt_f16_i16, "hs--", from_f16(i16(a))),
    OP(rcp_f16, "hh--", from_f16(1.0 / f16(a))),
    OP(exp_f16, "hh--", from_f16(exp2(f16(a)))),
    OP(log_f16, "hh--", from_f16(log2(f16(a)))),
    OP(med3_f32, "ffff",
       from_f32(larger(smaller(f32(a), f32(b)), smaller(larger(f32(a), f32(b)), f32(c))))),
    OP(alignbyte_b32, "bbbb", (a << 32 | b) >> 8 * (c & 3)),
    OP(maximum3_f16, "hhhh", from_f16(larger_or_nan(larger_or_nan(f16(a), f16(b)), f16(c)))),
    OP(minimum3_f16, "hhhh", from_f16(smaller_or_nan(smaller_or_nan(f16(a), f16(b)), f16(c)))),
    OP(max_f16, "hhh-", from_f16(larger(f16(a), f16(b)))),
    OP(min_f16, "hhh-", from_f16(smaller(f16(a), f16(b)))),
    OP(dot2c_f32_f16, "fbb-",
       from_f32(double(f16(a)) * f16(b) + double(f16(a >> 16)) * f16(b >> 16) + f32(x))),
    OP(dot2c_f32_bf16, "fbb-",
       from_f32(double(f32(a << 16)) * f32(b << 16) + double(f32(a & ~0xffff)) * f32(b & ~0xffff) +
                f32(x))),

    // Division
    OP(div_scale_f32, "ffff", from_f32(div_scale(f32(a), f32(b), f32(c), carry))),
    OP(div_scale_f64, "dddd", from_f64(div_scale(f64(a), f64(b), f64(c), carry))),
    OP(div_fmas_f32, "ffff", from_f32(div_fmas(f32(a), f32(b), f32(c), x))),
    OP(div_fmas_f64, "dddd", from_f64(div_fmas(f64(a), f64(b), f64(c), x))),
    OP(div_fixup_f32, "ffff", from_f32(div_fixup(f32(a), f32(b), f32(c)))),
    OP(div_fixup_f64, "dddd", from_f64(div_fixup(f64(a), f64(b), f64(c)))),

    // 32-bit and 64-bit integers
    OP(add_u32, "bbb-", a + b),
    OP(sub_u32, "bbb-", a - b),
    OP(subrev_u32, "bbb-", b - a),
    OP(add_i32, "bbb-", a + b),
    OP(sub_i32, "bbb-", a - b),
    OP(add3_u32, "bbbb", a + b + c),
    OP(add_co_u32, "bbb-", with_carry(a + b, carry)),
    OP(sub_co_u32, "bbb-", with_carry(a - b, carry)),
    OP(subrev_co_u32, "bbb-", with_carry(b - a, carry)),
    OP(addc_co_u32, "bbb-", with_carry(a + b + x, carry)),
    OP(subb_co_u32, "bbb-", with_carry(a - b - x, carry)),
    OP(subbrev_co_u32, "bbb-", with_carry(b - a - x, carry)),
    OP(mul_lo_u32, "bbb-", a* b),
    OP(mul_hi_u32, "bbb-", a* b >> 32),
    OP(mul_hi_i32, "bbb-", sign_extend(a, 32) * sign_extend(b, 32) >> 32),
    OP(mul_u32_u24, "bbb-", (a & 0xffffff) * (b & 0xffffff)),
    OP(mul_hi_u32_u24, "bbb-", (a & 0xffffff) * (b & 0xffffff) >> 32),
    OP(mul_i32_i24, "bbb-", sign_extend(a, 24) * sign_extend(b, 24)),
    OP(mul_hi_i32_i24, "bbb-", sign_extend(a, 24) * sign_extend(b, 24) >> 32),
    OP(mad_u32_u24, "bbbb", (a & 0xffffff) * (b & 0xffffff) + c),
    OP(mad_i32_i24, "bbbb", sign_extend(a, 24) * sign_extend(b, 24) + c),
    OP(mad_u64_u32, "qbbq", carry = a * b + c < c, a* b + c),
    OP(mad_i64_i32, "qbbi", carry = __int128(sign_extend(a, 32) * sign_extend(b, 32)) + i64(c) < 0,
       sign_extend(a, 32) * sign_extend(b, 32) + c),
    OP(min_i32, "bbb-", std::min<i32>(a, b)),
    OP(max_i32, "bbb-", std::max<i32>(a, b)),
    OP(min_u32, "bbb-", std::min(a, b)),
    OP(max_u32, "bbb-", std::max(a, b)),
    OP(min3_i32, "bbbb", std::min({i32(a), i32(b), i32(c)})),
    OP(max3_i32, "bbbb", std::max({i32(a), i32(b), i32(c)})),
    OP(med3_i32, "bbbb", median<i32>(a, b, c)),
    OP(min3_u32, "bbbb", std::min({a, b, c})),
    OP(max3_u32, "bbbb", std::max({a, b, c})),
    OP(med3_u32, "bbbb", median(a, b, c)),

    // Logic, shifts and bit fields
    OP(and_b32, "bbb-", a& b),
    OP(or_b32, "bbb-", a | b),
    OP(xor_b32, "bbb-", a ^ b),
    OP(xnor_b32, "bbb-", ~(a ^ b)),
    OP(or3_b32, "bbbb", a | b | c),
    OP(and_or_b32, "bbbb", (a & b) | c),
    OP(bitop3_b32, "bbbb", by_truth_table(a, b, c, x)),
    OP(bitop3_b16, "ssss", by_truth_table(a, b, c, x)),
    OP(lshlrev_b32, "bbb-", b << (a & 31)),
    OP(lshrrev_b32, "bbb-", b >> (a & 31)),
    OP(ashrrev_i32, "bbb-", i32(b) >> (a & 31)),
    OP(lshlrev_b64, "qbq-", b << (a & 63)),
    OP(lshrrev_b64, "qbq-", b >> (a & 63)),
    OP(ashrrev_i64, "qbi-", i64(b) >> (a & 63)),
    OP(lshl_add_u32, "bbbb", (a << (b & 31)) + c),
    OP(add_lshl_u32, "bbbb", (a + b) << (c & 31)),
    OP(lshl_or_b32, "bbbb", a << (b & 31) | c),
    OP(xad_u32, "bbbb", (a ^ b) + c),
    OP(lshl_add_u64, "qqbq", (a << (b & 7)) + c),
    OP(alignbit_b32, "bbbb", (a << 32 | b) >> (c & 31)),
    OP(perm_b32, "bbbb", permute_bytes(a, b, c)),
    OP(bfe_u32, "bbbb", bit_field(a, b & 31, c & 31, false)),
    OP(bfe_i32, "bbbb", bit_field(sign_extend(a, 32), b & 31, c & 31, true)),
    OP(bfi_b32, "bbbb", (a & b) | (~a & c)),
    OP(bfm_b32, "bbb-", ((1ull << (a & 31)) - 1) << (b & 31)),
    OP(mbcnt_lo_u32_b32, "bbb-", std::popcount(u32(a & ((1ull << lane) - 1))) + b),
    OP(mbcnt_hi_u32_b32, "bbb-", std::popcount(u32(a & ((1ull << lane) - 1) >> 32)) + b),

    // 16-bit integers
    OP(add_u16, "sss-", a + b),
    OP(sub_u16, "sss-", a - b),
    OP(subrev_u16, "sss-", b - a),
    OP(mul_lo_u16, "sss-", a* b),
    OP(mad_legacy_u16, "ssss", a* b + c),
    OP(mad_u16, "ssss", a* b + c),
    OP(sub_i16, "sss-", a - b),
    OP(add_i16, "sss-", a + b),
    OP(mad_u32_u16, "bssb", a* b + c),
    OP(mad_i32_i16, "bssb", sign_extend(a, 16) * sign_extend(b, 16) + c),
    OP(lshlrev_b16, "sss-", b << (a & 15)),
    OP(lshrrev_b16, "sss-", b >> (a & 15)),
    OP(ashrrev_i16, "sss-", i16(b) >> (a & 15)),
    OP(min_u16, "sss-", std::min(a, b)),
    OP(max_u16, "sss-", std::max(a, b)),
    OP(min_i16, "sss-", std::min<i16>(a, b)),
    OP(max_i16, "sss-", std::max<i16>(a, b)),
};

}  // namespace

const VectorOp& vector_op(const string& name) { return look_up(kOps, name); }

}  // namespace cdna
