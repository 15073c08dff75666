// The registers of a wave, and the state that the waves of a workgroup share.
#pragma once

#include <array>
#include <bit>
#include <vector>

#include "base.h"

namespace cdna {

// Operand numbers, as instructions encode them. Those below 128 are scalar registers.
constexpr u32 kVcc = 106, kExec = 126, kZero = 128, kLiteral = 255, kFirstVgpr = 256;
// The accumulation registers follow the vector registers in Wave::vgpr.
constexpr u32 kFirstAgpr = 256;
// Where LDS and scratch memory appear to flat instructions.
constexpr u64 kLdsAperture = 1ull << 60, kScratchAperture = 2ull << 60;
// What gfx90a's kernels are given for a buffer descriptor of their scratch memory.
constexpr u64 kScratchDescriptor = 1ull << 63;

// Who last touched a byte. Workgroups count from 1, so 0 is nobody.
struct Access {
  static constexpr u32 kSeveral = ~0u;
  u32 workgroup, wave, barriers_passed;
};
struct History {
  Access write, read;
};

struct Workgroup {
  u32 number, barriers_passed;
  std::vector<u8> lds;
  std::vector<History> lds_history;
};

// One value for each lane, wide enough for any operand.
using Lanes = std::array<u64, kLanes>;

struct Wave {
  alignas(64) u32 vgpr[512][kLanes];
  u32 sgpr[130];
  bool scc;
  u64 pc;
  u32 number;
  bool ended, at_barrier;
  std::vector<u8> scratch;
  Workgroup* workgroup;

  u64 pair(u32 r) const { return sgpr[r] | u64(sgpr[r + 1]) << 32; }
  void set_pair(u32 r, u64 value) {
    sgpr[r] = value;
    sgpr[r + 1] = value >> 32;
  }
  u64 exec() const { return pair(kExec); }
  bool can_run() const { return !ended && !at_barrier; }
  u64 read_lane(u32 r, int lane, bool wide) const {
    return vgpr[r][lane] | (wide ? u64(vgpr[r + 1][lane]) << 32 : 0);
  }
  void write_lane(u32 r, int lane, bool wide, u64 value) {
    vgpr[r][lane] = value;
    if (wide) vgpr[r + 1][lane] = value >> 32;
  }
};

#define EACH_ACTIVE_LANE(lane, wave) \
  for (u64 left = (wave).exec(), lane; lane = std::countr_zero(left), left; left &= left - 1)

}  // namespace cdna
