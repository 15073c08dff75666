// The VOP3P encoding: two results at once, mixed precision, and the accumulation registers.
#include "isa/instruction.h"
#include "isa/operands.h"

namespace cdna {
namespace {

struct PackedFields {
  u32 dest, source[3];
  // For the low result and the high one, a bit for each source.
  u32 upper_half[2], neg[2];

  explicit PackedFields(u64 word)
      : dest(bits(word, 7, 0)),
        source{bits(word, 40, 32), bits(word, 49, 41), bits(word, 58, 50)},
        upper_half{bits(word, 13, 11), bits(word, 60, 59) | bits(word, 14, 14) << 2},
        neg{bits(word, 63, 61), bits(word, 10, 8)} {}
};

// Fused on CDNA, whatever the name says. The high result's bits mean "is float16" and "abs".
Step decode_mixed(const string& name, const PackedFields& p) {
  return [=, to_low = has(name, "mixlo"), to_high = has(name, "mixhi")](Wave& wave) {
    Lanes in[3];
    for (int i = 0; i < 3; i++) {
      bool is_f16 = bit(p.upper_half[1], i);
      u32 cleared = u32(bit(p.neg[1], i)) << 31, flipped = u32(bit(p.neg[0], i)) << 31;
      read_lanes(wave, p.source[i], is_f16 ? 'h' : 'f', 0, in[i]);
      if (is_f16) EACH_LANE(l) in[i][l] = from_f32(f16(in[i][l] >> 16 * bit(p.upper_half[0], i)));
      EACH_LANE(l) in[i][l] = (in[i][l] & ~cleared) ^ flipped;
    }
    EACH_ACTIVE_LANE(l, wave) {
      float result = fmaf(f32(in[0][l]), f32(in[1][l]), f32(in[2][l]));
      u32& to = wave.vgpr[p.dest][l];
      to = to_low    ? (to & 0xffff0000) | from_f16(result)
           : to_high ? u16(to) | from_f16(result) << 16
                     : from_f32(result);
    }
  };
}

// v_pk_NAME is v_NAME twice: on the halves of a register, or on a pair of registers.
Step decode_twice(const string& name, const PackedFields& p) {
  const bool is_move = name == "v_pk_mov_b32", on_pairs = has(name, "32");
  const VectorOp op = vector_op("v_" + name.substr(5));
  return [=](Wave& wave) {
    static Lanes in[3], out[2], unused;
    for (int half = 0; half < 2; half++) {
      for (int i = 0; i < 3 && op.types[i + 1] != '-'; i++) {
        u32 operand = p.source[is_move ? half : i];
        bool upper = is_move ? bit(p.upper_half[0], half) : bit(p.upper_half[half], i);
        if (!on_pairs) {
          read_lanes(wave, operand, op.types[1], 0, in[i]);
          EACH_LANE(l) in[i][l] = u16(in[i][l] >> 16 * upper);
        } else if (operand < kZero || operand >= kFirstVgpr) {
          read_lanes(wave, operand + upper, 'f', 0, in[i]);
        } else {
          in[i].fill(upper ? 0 : read_scalar(wave, operand, 'f'));
        }
        if (bit(p.neg[half], i)) EACH_LANE(l) in[i][l] ^= 1u << (on_pairs ? 31 : 15);
      }
      op.run(in[0].data(), in[1].data(), in[2].data(), in[2].data(), out[half].data(),
             unused.data());
    }
    if (on_pairs) {
      write_lanes(wave, p.dest + 1, false, out[1], wave.exec());
    } else {
      EACH_LANE(l) out[0][l] = u16(out[0][l]) | out[1][l] << 16;
    }
    write_lanes(wave, p.dest, false, out[0], wave.exec());
  };
}

}  // namespace

Step decode_packed(const string& name, u64 word) {
  const PackedFields p(word);
  if (bit(word, 15)) fail("unimplemented clamp on " + name);
  if (name == "v_accvgpr_read") {
    return [=, r = kFirstAgpr + p.source[0] - kFirstVgpr](Wave& wave) {
      EACH_ACTIVE_LANE(l, wave) wave.vgpr[p.dest][l] = wave.vgpr[r][l];
    };
  }
  if (name == "v_accvgpr_write") {
    return [=](Wave& wave) {
      Lanes values;
      read_lanes(wave, p.source[0], 'b', 0, values);
      write_lanes(wave, kFirstAgpr + p.dest, false, values, wave.exec());
    };
  }
  return has(name, "_mix") ? decode_mixed(name, p) : decode_twice(name, p);
}

}  // namespace cdna
