// Loads, stores and atomics: of scalars, global memory, buffers and LDS.
#include "isa/instruction.h"
#include "isa/operands.h"
#include "machine/memory.h"

namespace cdna {
namespace {

// What a load or store moves for one lane, which its name tells.
class Transfer {
 public:
  explicit Transfer(const string& name)
      : how(has(name, "store") || has(name, "write") ? Touch::kWrite : Touch::kRead),
        size(size_in(name)),
        signed_(has(name, "sbyte") || has(name, "sshort") || has(name, "_i8") || has(name, "_i16")),
        half_register_(has(name, "d16")),
        upper_half_(has(name, "d16_hi")) {
    bool plain = is_store() || has(name, "load") || has(name, "read");
    if (!plain || has(name, "format") || has(name, "_tr") || has(name, "addtid") ||
        has(name, "_lds"))
      fail("unimplemented " + name);
  }

  bool is_store() const { return how == Touch::kWrite; }

  // Moves registers from `r` on. `touch` is given the bytes to fill or to store.
  template <class Toucher>
  void run(Wave& wave, int lane, u32 r, Toucher touch) const {
    u32 data[4] = {};
    if (is_store()) {
      for (u32 i = 0; i * 4 < size; i++) data[i] = wave.vgpr[r + i][lane] >> 16 * upper_half_;
      return touch(data);
    }
    touch(data);
    if (signed_) data[0] = sign_extend(data[0], 8 * size);
    // With SRAM ECC, which is on for Instinct, a d16 load need not keep the other half.
    if (half_register_) data[0] = upper_half_ ? data[0] << 16 : u16(data[0]);
    for (u32 i = 0; i * 4 < size; i++) wave.vgpr[r + i][lane] = data[i];
  }

  const Touch how;
  const u32 size;

 private:
  static u32 size_in(const string& name) {
    if (has(name, "x4") || has(name, "b128")) return 16;
    if (has(name, "x3") || has(name, "b96")) return 12;
    if (has(name, "x2") || has(name, "b64")) return 8;
    if (has(name, "dword") || has(name, "b32")) return 4;
    return has(name, "byte") || has(name, "8") ? 1 : 2;
  }

  const bool signed_, half_register_, upper_half_;
};

// The new contents of memory, from the old and the instruction's one or two values.
using Combine = u64 (*)(u64 old, u64 x, u64 y);

Combine atomic_op(const string& name, bool wide) {
#define IF_NAMED(condition, ...) \
  if (condition) return [](u64 old, u64 x, u64 y) -> u64 { return __VA_ARGS__; }
  IF_NAMED(has(name, "cmpswap"), old == y ? x : old);
  IF_NAMED(has(name, "cmpst"), old == x ? y : old);
  IF_NAMED(has(name, "swap") || has(name, "wrxchg"), x);
  IF_NAMED(has(name, "pk_add") && has(name, "bf16"),
           from_bf16(f32(old << 16) + f32(x << 16)) |
               from_bf16(f32(old & ~0xffff) + f32(x & ~0xffff)) << 16);
  IF_NAMED(has(name, "pk_add"),
           from_f16(f16(old) + f16(x)) | from_f16(f16(old >> 16) + f16(x >> 16)) << 16);
  IF_NAMED(has(name, "_add") && has(name, "f32"), from_f32(f32(old) + f32(x)));
  IF_NAMED(has(name, "_add") && has(name, "f64"), from_f64(f64(old) + f64(x)));
  IF_NAMED(has(name, "_add"), old + x);
  IF_NAMED(has(name, "_sub"), old - x);
  IF_NAMED(has(name, "_or"), old | x);
  IF_NAMED(has(name, "_and"), old & x);
  IF_NAMED(has(name, "_xor"), old ^ x);
  IF_NAMED(has(name, "umax"), std::max(old, x));
  IF_NAMED(has(name, "umin"), std::min(old, x));
  IF_NAMED(has(name, "smax") && !wide, std::max<i32>(old, x));
  IF_NAMED(has(name, "smin") && !wide, std::min<i32>(old, x));
#undef IF_NAMED
  fail("unimplemented " + name);
}

// The registers of an atomic: its two values, and where the old contents go if it `returns` them.
struct Atomic {
  bool wide, returns;
  u32 x, y, dest;
  Combine combine;

  void run(Wave& wave, int lane, u64 address) const {
    u64 old = 0;
    touch_flat(wave, lane, address, &old, 4 << wide, Touch::kAtomicRead);
    u64 next = combine(old, wave.read_lane(x, lane, wide), wave.read_lane(y, lane, wide));
    touch_flat(wave, lane, address, &next, 4 << wide, Touch::kAtomicWrite);
    if (returns) wave.write_lane(dest, lane, wide, old);
  }
};

bool is_float_atomic(const string& name) {
  return has(name, "f16") || has(name, "f32") || has(name, "f64");
}

// ds_swizzle, ds_permute and ds_bpermute move values between lanes, and touch no memory.
Step decode_lane_exchange(const string& name, u32 offset, u32 address, u32 data, u32 dest) {
  const bool swizzles = has(name, "swizzle"), pushes = name == "ds_permute_b32";
  if (swizzles && offset >= 0xc000) fail("unimplemented swizzle mode");
  return [=](Wave& wave) {
    Lanes out{};
    EACH_ACTIVE_LANE(l, wave) {
      u32 other;
      if (!swizzles) {
        other = (wave.vgpr[address][l] + offset) / 4 % kLanes;
      } else if (bit(offset, 15)) {  // Within each four lanes.
        other = (l & 60) + (offset >> 2 * (l & 3) & 3);
      } else {  // Masks to and, or and xor the lane's number with.
        other = (l & 32) | ((((l & offset) | offset >> 5) ^ offset >> 10) & 31);
      }
      if (pushes) {
        out[other] = wave.vgpr[data][l];
      } else if (bit(wave.exec(), other)) {
        out[l] = wave.vgpr[swizzles ? address : data][other];
      }
    }
    write_lanes(wave, dest, false, out, wave.exec());
  };
}

}  // namespace

Step decode_scalar_load(const string& name, u64 word) {
  const u32 log2_dwords = bits(word, 25, 18), base = 2 * bits(word, 5, 0), dest = bits(word, 12, 6);
  const bool has_immediate = bit(word, 17), has_register = bit(word, 14);
  if (log2_dwords > 4) fail("unimplemented " + name);
  return [=](Wave& wave) {
    u64 address = wave.pair(base);
    if (has_immediate) address += sign_extend(word >> 32, 21);
    if (has_register) address += wave.sgpr[bits(word, 63, 57)];
    if (!has_immediate && !has_register) address += wave.sgpr[bits(word, 38, 32)];
    touch_global(wave, address & ~3ull, &wave.sgpr[dest], 4 << log2_dwords, Touch::kRead);
  };
}

Step decode_global(const string& name, u64 word) {
  enum Segment { kFlat, kScratch, kGlobal };
  const u32 segment = bits(word, 15, 14), address = bits(word, 39, 32), base = bits(word, 54, 48);
  const u32 bank = kFirstAgpr * bit(word, 55);
  const u32 data = bank + bits(word, 47, 40), dest = bank + bits(word, 63, 56);
  const bool has_base = segment != kFlat && base != 127;
  const i64 offset = segment == kFlat ? bits(word, 11, 0) : sign_extend(word, 13);
  auto address_of = [=](const Wave& wave, int lane) {
    return offset + wave.read_lane(address, lane, !has_base) + (has_base ? wave.pair(base) : 0);
  };

  if (has(name, "atomic")) {
    const bool wide = has(name, "x2") || has(name, "f64"), on_floats = is_float_atomic(name);
    const Atomic atomic{wide, bit(word, 16), data, data + 1 + wide, dest, atomic_op(name, wide)};
    return [=](Wave& wave) {
      LineCounter lines;
      counts.float_atomics += on_floats;
      EACH_ACTIVE_LANE(l, wave) {
        u64 at = address_of(wave, l);
        atomic.run(wave, l, at);
        lines.add(at, 4 << wide);
      }
    };
  }
  const Transfer t(name);
  const u32 r = t.is_store() ? data : dest;
  if (segment == kScratch && target != "gfx90a") {
    return [=](Wave& wave) {
      EACH_ACTIVE_LANE(l, wave) {
        u32 at =
            offset + (has_base ? wave.sgpr[base] : 0) + (bit(word, 13) ? wave.vgpr[address][l] : 0);
        t.run(wave, l, r, [&](u32* bytes) { touch_scratch(wave, l, at, bytes, t.size, t.how); });
      }
    };
  }
  if (segment == kScratch || bit(word, 13)) fail("unimplemented form of " + name);
  return [=](Wave& wave) {
    LineCounter lines;
    EACH_ACTIVE_LANE(l, wave) {
      u64 at = address_of(wave, l);
      t.run(wave, l, r, [&](u32* bytes) { touch_flat(wave, l, at, bytes, t.size, t.how); });
      lines.add(at, t.size);
    }
  };
}

Step decode_buffer(const string& name, u64 word) {
  // There are no caches to write back or to invalidate.
  if (name == "buffer_wbl2" || name == "buffer_inv" || has(name, "wbinvl1")) return [](Wave&) {};
  const Transfer t(name);
  if (bit(word, 13) || bit(word, 16)) fail("unimplemented form of " + name);
  const u32 descriptor = 4 * bits(word, 52, 48),
            r = bits(word, 47, 40) + kFirstAgpr * bit(word, 55);
  auto offset_of = [=](const Wave& wave, int lane) -> u32 {
    return bits(word, 11, 0) + (bit(word, 12) ? wave.vgpr[bits(word, 39, 32)][lane] : 0);
  };
  return [=](Wave& wave) {
    const u64 wave_offset = read_scalar(wave, bits(word, 63, 56), 'b');
    if (wave.pair(descriptor) == kScratchDescriptor) {
      EACH_ACTIVE_LANE(l, wave) {
        u32 at = wave_offset / kLanes + offset_of(wave, l);
        t.run(wave, l, r, [&](u32* bytes) { touch_scratch(wave, l, at, bytes, t.size, t.how); });
      }
      return;
    }
    if (bit(wave.sgpr[descriptor + 1], 31) || bit(wave.sgpr[descriptor + 3], 23))
      fail("unimplemented: a swizzled buffer");
    const u64 base = wave.pair(descriptor) & 0xffffffffffff, length = wave.sgpr[descriptor + 2];
    LineCounter lines;
    EACH_ACTIVE_LANE(l, wave) {
      // Past the length a load gives zero and a store is dropped, which is how Triton masks.
      u64 at = wave_offset + offset_of(wave, l);
      u32 size = at >= length ? 0 : at + t.size <= length ? t.size : (length - at) & ~3;
      t.run(wave, l, r, [&](u32* bytes) {
        if (size) touch_global(wave, base + at, bytes, size, t.how);
      });
      if (size) lines.add(base + at, size);
    }
  };
}

Step decode_lds(const string& name, u64 word) {
  const u32 offset = bits(word, 15, 0), address = bits(word, 39, 32),
            bank = kFirstAgpr * bit(word, 25);
  const u32 dest = bank + bits(word, 63, 56);
  const std::array data{bank + bits(word, 47, 40), bank + bits(word, 55, 48)};
  if (has(name, "permute") || has(name, "swizzle"))
    return decode_lane_exchange(name, offset, address, data[0], dest);
  if (!has(name, "read") && !has(name, "write")) {
    const bool wide = has(name, "64"), on_floats = is_float_atomic(name);
    const Atomic atomic{wide, has(name, "rtn"), data[0], data[1], dest, atomic_op(name, wide)};
    return [=](Wave& wave) {
      counts.float_atomics += on_floats;
      EACH_ACTIVE_LANE(l, wave)
      atomic.run(wave, l, kLdsAperture + u32(wave.vgpr[address][l] + offset));
    };
  }
  const Transfer t(name);
  // read2 and write2 make two accesses, and each byte of the offset counts elements for one.
  const u32 accesses = has(name, "read2") || has(name, "write2") ? 2 : 1;
  const u32 scale = t.size * (has(name, "st64") ? 64 : 1);
  return [=](Wave& wave) {
    EACH_ACTIVE_LANE(l, wave) {
      const u32 base = wave.vgpr[address][l];
      for (u32 i = 0; i < accesses; i++) {
        u32 at = base + (accesses == 1 ? offset : (offset >> 8 * i & 255) * scale);
        u32 r = t.is_store() ? data[i] : dest + i * t.size / 4;
        t.run(wave, l, r, [&](u32* bytes) { touch_lds(wave, at, bytes, t.size, t.how); });
      }
    }
  };
}

}  // namespace cdna
