// What every part of the simulator shares. The simulator is a stand-in for an AMD GPU: it models
// results, never time, and anything that it does not know is an error.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace cdna {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using std::string;

constexpr int kLanes = 64;
#define EACH_LANE(lane) for (int lane = 0; lane < kLanes; lane++)

[[noreturn]] inline void fail(const string& why) { throw std::runtime_error(why); }

inline bool has(const string& text, const char* part) { return text.find(part) != string::npos; }

// Bits `high` down to `low`, both included, as the ISA manual writes its fields.
inline u32 bits(u64 word, int high, int low) {
  return (word >> low) & ((1ull << (high - low + 1)) - 1);
}
inline bool bit(u64 word, int which) { return word >> which & 1; }
inline i64 sign_extend(u64 value, int width) { return i64(value << (64 - width)) >> (64 - width); }

enum Schedule : u64 { kForwards, kBackwards, kRandom };

// library.py mirrors these two structs, and explains their fields.
struct Settings {
  u64 execute = 1;
  Schedule schedule = kForwards;
  u64 seed = 1;
  u64 find_races = 0;
  u64 count_lines = 0;
  u64 ulp_error = 0;
  u64 preload_arguments = 1;
};
struct Counts {
  u64 launches, workgroups, instructions, bytes_loaded, bytes_stored, line_bytes, float_atomics;
  u64 races;
};

inline Settings settings;
inline Counts counts;
inline string target = "gfx942";

inline u32 lds_bytes_per_unit() { return (target == "gfx950" ? 160 : 64) * 1024; }

}  // namespace cdna
