// Loading the ELF files that hold kernels. LLVM's "User Guide for AMDGPU Backend" describes them.
#pragma once

#include <memory>
#include <span>

#include "isa/instruction.h"

namespace cdna {

// How the hardware is to start a kernel's waves.
struct KernelDescriptor {
  u32 lds_bytes, scratch_bytes, argument_bytes, unused;
  i64 entry_offset;
  u32 reserved[5], rsrc3, rsrc1, rsrc2;
  u16 properties, preload;
};

struct Argument {
  string kind;
  u64 offset, size;
};

struct Module;

struct Kernel {
  string name;
  Module* module;
  const KernelDescriptor* descriptor;
  std::vector<Argument> arguments;
  u64 vgprs, max_threads;
};

struct Module {
  std::span<u8> image;
  // For each dword of the image, the instruction there, once it has run.
  std::vector<std::unique_ptr<Instruction>> decoded;
  std::map<string, Kernel> kernels;
  std::map<string, std::span<u8>> symbols;
};

// Loads an ELF file, or the target's from an offload bundle. It lives as long as the process.
Module* load_module(const void* file);

}  // namespace cdna
