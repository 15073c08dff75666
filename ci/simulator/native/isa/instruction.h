// An instruction is decoded once, into a closure that executes it. decode.cpp takes the bits apart,
// and hands the fields to the file for that kind of instruction.
#pragma once

#include <functional>
#include <map>

#include "machine/wave.h"

namespace cdna {

using Step = std::function<void(Wave&)>;

struct Instruction {
  string name;
  Step step;
  u32 bytes = 4;
};

// `word` is the next eight bytes of code.
Instruction decode(u64 word);

// The fields of every encoding of a vector ALU instruction.
struct VectorFields {
  static constexpr u32 kWholeRegister = 6;
  u32 dest = 0, source[3] = {kZero, kZero, kZero}, literal = 0;
  u32 carry_in = kVcc, mask_out = kVcc;
  // The long encoding, VOP3. `abs`, `neg` and `upper_half` have a bit for each operand.
  bool vop3 = false;
  u32 abs = 0, neg = 0, upper_half = 0, output_scale = 0, clamp = 0;
  // SDWA picks a byte (0 to 3) or a half (4, 5) of each operand.
  u32 part[3] = {kWholeRegister, kWholeRegister, kWholeRegister}, sign_extended = 0;
  u32 dest_part = kWholeRegister, dest_rest = 0;
  // DPP takes the first source from another lane.
  bool dpp = false, dpp_zero_if_invalid = false;
  u32 dpp_control = 0, dpp_banks = 0, dpp_rows = 0;
};

struct VectorOp {
  // The result's type and then the sources', in the letters of operands.h.
  const char* types;
  void (*run)(const u64* a, const u64* b, const u64* c, const u64* extra, u64* result, u64* carry);
};
const VectorOp& vector_op(const string& name);

Step decode_control(const string& name, u16 immediate);
Step decode_scalar(string name, u32 dest, u32 a, u32 b, u32 literal);
Step decode_vector(const string& name, VectorFields fields);
Step decode_packed(const string& name, u64 word);
Step decode_scalar_load(const string& name, u64 word);
Step decode_global(const string& name, u64 word);
Step decode_buffer(const string& name, u64 word);
Step decode_lds(const string& name, u64 word);

template <class Value>
const Value& look_up(const std::map<string, Value>& table, const string& name) {
  auto found = table.find(name);
  if (found == table.end()) fail("unimplemented " + name);
  return found->second;
}

}  // namespace cdna
