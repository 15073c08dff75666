// Vector ALU instructions: what surrounds the arithmetic of vector_ops.cpp.
#include "isa/instruction.h"
#include "isa/operands.h"

namespace cdna {
namespace {

// The lane that DPP reads from, or -1 for none. A row is 16 lanes.
int dpp_source(u32 control, int lane) {
  int row = lane & 48, within = lane & 15, n = control & 15;
  if (control <= 0xff) return (lane & 60) + (control >> 2 * (lane & 3) & 3);  // quad_perm
  switch (control & ~15) {
    case 0x100: return within + n < 16 ? lane + n : -1;  // row_shl
    case 0x110: return within >= n ? lane - n : -1;      // row_shr
    case 0x120: return row + ((within - n) & 15);        // row_ror
    case 0x150: return row + n;                          // row_newbcast
  }
  switch (control) {
    case 0x130: return lane < 63 ? lane + 1 : -1;  // wave_shl
    case 0x134: return (lane + 1) & 63;            // wave_rol
    case 0x138: return lane - 1;                   // wave_shr
    case 0x13c: return (lane - 1) & 63;            // wave_ror
    case 0x140: return lane ^ 15;                  // row_mirror
    case 0x141: return lane ^ 7;                   // row_half_mirror
    case 0x142: return row - 1;                    // row_bcast:15
    case 0x143: return lane >= 32 ? 31 : -1;       // row_bcast:31
  }
  fail("unimplemented DPP control");
}

// Moves the values between lanes, and returns the lanes that may be written.
u64 apply_dpp(const VectorFields& v, u64 exec, Lanes& values) {
  const Lanes before = values;
  u64 mask = exec;
  EACH_LANE(l) {
    int from = dpp_source(v.dpp_control, l);
    bool valid = from >= 0 && bit(exec, from);
    bool enabled = bit(v.dpp_rows, l >> 4) && bit(v.dpp_banks, l >> 2 & 3);
    values[l] = valid ? before[from] : 0;
    if (!enabled || (!valid && !v.dpp_zero_if_invalid)) mask &= ~(1ull << l);
  }
  return mask;
}

u32 part_offset(u32 part) { return part < 4 ? 8 * part : 16 * (part - 4); }
u32 part_width(u32 part) { return part < 4 ? 8 : 16; }

// Reads the sources through their modifiers, and returns the lanes to write.
u64 read_sources(const Wave& wave, const VectorFields& v, const char* types, Lanes* sources) {
  u64 mask = wave.exec();
  for (int i = 0; i < 3 && types[i] != '-'; i++) {
    const char type = types[i];
    Lanes& x = sources[i];
    read_lanes(wave, v.source[i], type, v.literal, x);
    if (v.dpp && i == 0) mask = apply_dpp(v, mask, x);
    if (u32 part = v.part[i]; part != v.kWholeRegister) {
      EACH_LANE(l)
      x[l] = u32(bit_field(x[l], part_offset(part), part_width(part), bit(v.sign_extended, i)));
    }
    if (is_half(type)) EACH_LANE(l) x[l] = u16(x[l] >> 16 * bit(v.upper_half, i));
    if (bit(v.abs | v.neg, i)) {
      if (!is_float(type)) fail("a float modifier on an integer");
      u64 sign = 1ull << (type == 'd' ? 63 : type == 'f' ? 31 : 15);
      u64 keep = bit(v.abs, i) ? ~sign : ~0ull, flip = bit(v.neg, i) ? sign : 0;
      EACH_LANE(l) x[l] = (x[l] & keep) ^ flip;
    }
  }
  return mask;
}

// SDWA: the rest of the destination is cleared (0), takes the sign (1) or is kept (2).
void place_in_part(const VectorFields& v, const u32* old, Lanes& results) {
  u32 offset = part_offset(v.dest_part), width = part_width(v.dest_part);
  u32 kept = v.dest_rest == 2 ? ~(((1u << width) - 1) << offset) : 0;
  EACH_LANE(l)
  results[l] = bit_field(results[l], 0, width, v.dest_rest == 1) << offset | (old[l] & kept);
}

u64 ballot(const Lanes& flags) {
  u64 mask = 0;
  EACH_LANE(l) mask |= (flags[l] & 1) << l;
  return mask;
}

// The name is v_cmp_TEST_TYPE, or v_cmpx_TEST_TYPE if the result also goes to EXEC.
Step decode_compare(const string& name, const VectorFields& v) {
  // A bit for each outcome that passes: less, equal, greater and unordered.
  static const std::map<string, int> kTests = {
      {"f", 0},    {"lt", 1},   {"eq", 2},   {"le", 3},   {"gt", 4},   {"lg", 5},   {"ne", 5},
      {"ge", 6},   {"o", 7},    {"t", 7},    {"u", 8},    {"nge", 9},  {"nlg", 10}, {"ngt", 11},
      {"nle", 12}, {"neq", 13}, {"nlt", 14}, {"tru", 15}, {"class", 0}};
  size_t test_start = name.find('_', 2) + 1, type_start = name.rfind('_') + 1;
  const int passing = look_up(kTests, name.substr(test_start, type_start - 1 - test_start));
  const bool classifies = has(name, "class"), to_exec = has(name, "cmpx");
  const char kind = name[type_start];
  const int width = std::stoi(name.substr(type_start + 1));
  const char type = (kind == 'f' ? "hfd" : kind == 'i' ? "sbi" : "sbq")[width / 32];
  return [=](Wave& wave) {
    Lanes in[3], passed;
    const char types[] = {type, classifies ? 'b' : type, '-'};
    u64 mask = read_sources(wave, v, types, in);
    auto compare_as = [&](auto value_of) {
      EACH_LANE(l) {
        auto a = value_of(in[0][l]), b = value_of(in[1][l]);
        passed[l] = passing >> (a < b ? 0 : a == b ? 1 : a > b ? 2 : 3);
      }
    };
    if (classifies) {
      EACH_LANE(l) passed[l] = in[1][l] >> float_class(in[0][l], width);
    } else if (type == 'f') {
      compare_as([](u64 x) { return f32(x); });
    } else if (is_float(type)) {
      compare_as([=](u64 x) { return type == 'd' ? f64(x) : f16(x); });
    } else if (kind == 'i') {
      compare_as([=](u64 x) { return sign_extend(x, width); });
    } else {
      compare_as([](u64 x) { return x; });
    }
    mask &= ballot(passed);
    wave.set_pair(v.mask_out, mask);
    if (to_exec) wave.set_pair(kExec, mask);
  };
}

// The instructions that only move registers about. Empty for any other.
Step decode_move(const string& name, const VectorFields& v) {
  const u32 a = v.source[0], b = v.source[1], r = a - kFirstVgpr;
  if (name == "v_nop") return [](Wave&) {};
  if (name == "v_readfirstlane_b32") {
    return [=](Wave& wave) {
      int lane = std::countr_zero(wave.exec()) & 63;
      wave.sgpr[v.dest] =
          a < kFirstVgpr ? read_scalar(wave, a, 'b', v.literal) : wave.vgpr[r][lane];
    };
  }
  if (name == "v_readlane_b32") {
    return [=](Wave& wave) { wave.sgpr[v.dest] = wave.vgpr[r][read_scalar(wave, b, 'b') & 63]; };
  }
  if (name == "v_writelane_b32") {
    return [=](Wave& wave) {
      wave.vgpr[v.dest][read_scalar(wave, b, 'b') & 63] = read_scalar(wave, a, 'b');
    };
  }
  if (name == "v_swap_b32") {
    return [=](Wave& wave) {
      EACH_ACTIVE_LANE(l, wave) std::swap(wave.vgpr[v.dest][l], wave.vgpr[r][l]);
    };
  }
  if (name == "v_accvgpr_mov_b32") {
    return [=](Wave& wave) {
      EACH_ACTIVE_LANE(l, wave) wave.vgpr[kFirstAgpr + v.dest][l] = wave.vgpr[kFirstAgpr + r][l];
    };
  }
  if (has(name, "v_permlane")) {
    return [=, span = has(name, "16") ? 16 : 32](Wave& wave) {
      if (~wave.exec()) fail("unimplemented: a permlane with lanes off");
      EACH_LANE(l) if (!(l & span)) std::swap(wave.vgpr[r][l], wave.vgpr[v.dest][l + span]);
    };
  }
  return {};
}

Step decode_arithmetic(const string& name, VectorFields v) {
  const VectorOp op = vector_op(name);
  const char type = op.types[0];
  const bool names_carry = has(name, "addc") || has(name, "subb") || has(name, "cndmask");
  const bool reads_carry = names_carry || has(name, "div_fmas");
  const bool writes_carry =
      has(name, "_co_") || has(name, "div_scale") || has(name, "mad_u64") || has(name, "mad_i64");
  const bool accumulates = has(name, "mac_") || has(name, "dot2c"), has_table = has(name, "bitop3");
  const bool keeps_other_half =
      is_half(type) && (has_table || name == "v_mad_u16" || name == "v_fma_f16" ||
                        name == "v_add_i16" || name == "v_sub_i16");

  // Some instructions put the modifiers' bits to other uses.
  if (v.vop3 && names_carry) v.carry_in = v.source[2];
  if (v.vop3 && writes_carry) {
    v.mask_out = v.abs | v.upper_half << 3;
    v.abs = v.upper_half = 0;
  }
  const u64 truth_table = v.output_scale << 6 | v.abs << 3 | v.neg;
  if (has_table) v.output_scale = v.abs = v.neg = 0;

  const bool saturates =
      v.clamp && (name == "v_add_u32" || name == "v_sub_u32" || name == "v_subrev_u32");
  const bool clamps = v.clamp && type == 'f';
  if (v.output_scale || (v.clamp && !saturates && !clamps))
    fail("unimplemented output modifier on " + name);

  return [=](Wave& wave) {
    static Lanes in[3], extra, out, carry;
    const u32* old = wave.vgpr[v.dest];
    u64 mask = read_sources(wave, v, op.types + 1, in);
    if (reads_carry) {
      u64 carries = wave.pair(v.carry_in);
      EACH_LANE(l) extra[l] = carries >> l & 1;
    }
    if (accumulates) read_lanes(wave, kFirstVgpr + v.dest, type, 0, extra);
    if (has_table) extra.fill(truth_table);
    op.run(in[0].data(), in[1].data(), in[2].data(), extra.data(), out.data(), carry.data());
    if (clamps) EACH_LANE(l) out[l] = from_f32(f32(out[l]) > 0 ? std::min(f32(out[l]), 1.f) : 0);
    if (saturates) EACH_LANE(l) out[l] = std::clamp<i64>(out[l], 0, 0xffffffff);
    if (is_half(type)) EACH_LANE(l) out[l] = u16(out[l]);
    if (keeps_other_half) {
      EACH_LANE(l)
      out[l] = bit(v.upper_half, 3) ? out[l] << 16 | u16(old[l]) : out[l] | (old[l] & 0xffff0000);
    }
    if (v.dest_part != v.kWholeRegister) place_in_part(v, old, out);
    write_lanes(wave, v.dest, is_wide(type), out, mask);
    if (writes_carry) wave.set_pair(v.mask_out, ballot(carry) & mask);
  };
}

}  // namespace

Step decode_vector(const string& name, VectorFields fields) {
  if (has(name, "v_cmp")) return decode_compare(name, fields);
  if (Step move = decode_move(name, fields)) return move;
  return decode_arithmetic(name, fields);
}

}  // namespace cdna
