#include "machine/code_object.h"

#include <dlfcn.h>
#include <elf.h>

#include <cstring>

namespace cdna {
namespace {

template <class T>
std::span<const T> table_at(const u8* file, u64 offset, u64 entries) {
  return {reinterpret_cast<const T*>(file + offset), entries};
}

template <class T>
T value_at(const u8* bytes) {
  T value;
  memcpy(&value, bytes, sizeof value);
  return value;
}

// The kernels' metadata is MessagePack, of which it uses numbers, strings, arrays and maps.
struct Node {
  u64 number = 0;
  string text;
  std::vector<Node> items;
  std::map<string, Node> fields;
};

Node unpack(const u8*& next) {
  auto big_endian = [&](int size) {
    u64 n = 0;
    while (size--) n = n << 8 | *next++;
    return n;
  };
  Node node;
  const u8 tag = *next++;
  if (tag < 0x80) {
    node.number = tag;
  } else if (tag == 0xc2 || tag == 0xc3) {
    node.number = tag & 1;
  } else if (tag >= 0xcc && tag <= 0xcf) {
    node.number = big_endian(1 << (tag - 0xcc));
  } else if (tag < 0x90 || tag == 0xde) {
    for (u64 n = tag == 0xde ? big_endian(2) : tag & 15; n--;) {
      string key = unpack(next).text;
      node.fields[key] = unpack(next);
    }
  } else if (tag < 0xa0 || tag == 0xdc) {
    for (u64 n = tag == 0xdc ? big_endian(2) : tag & 15; n--;) node.items.push_back(unpack(next));
  } else if (tag < 0xc0 || tag == 0xd9 || tag == 0xda) {
    u64 length = tag < 0xc0 ? tag & 31 : big_endian(tag - 0xd8);
    node.text.assign(reinterpret_cast<const char*>(next), length);
    next += length;
  } else {
    fail("unimplemented tag in a kernel's metadata");
  }
  return node;
}

void check_target(const Elf64_Ehdr& header) {
  static const std::map<string, u32> kMachines = {
      {"gfx90a", 0x3f}, {"gfx942", 0x4c}, {"gfx950", 0x4f}};
  if (header.e_machine != EM_AMDGPU || (header.e_flags & 255) != look_up(kMachines, target))
    fail("not a code object for " + target);
}

std::span<u8> map_segments(const u8* file, std::span<const Elf64_Phdr> segments) {
  constexpr u64 kPage = 4096, kReadAhead = 256;
  u64 size = 0;
  for (const auto& segment : segments) {
    if (segment.p_type == PT_LOAD) size = std::max(size, segment.p_vaddr + segment.p_memsz);
  }
  size = (size + kReadAhead + kPage - 1) / kPage * kPage;
  // XLA checks that its constants, which lie in the image, are aligned.
  auto* image = static_cast<u8*>(memset(aligned_alloc(kPage, size), 0, size));
  for (const auto& segment : segments) {
    if (segment.p_type == PT_LOAD)
      memcpy(image + segment.p_vaddr, file + segment.p_offset, segment.p_filesz);
  }
  return {image, size};
}

void link(const u8* file, std::span<const Elf64_Shdr> sections, Module& module) {
  constexpr u32 kAbsolute64 = 3, kRelative64 = 13;
  auto symbols_in = [&](const Elf64_Shdr& section) {
    return table_at<Elf64_Sym>(file, section.sh_offset, section.sh_size / sizeof(Elf64_Sym));
  };
  for (const auto& section : sections) {
    const Elf64_Shdr& linked = sections[section.sh_link];
    if (section.sh_type == SHT_DYNSYM) {
      for (const auto& symbol : symbols_in(section)) {
        auto* name = reinterpret_cast<const char*>(file + linked.sh_offset + symbol.st_name);
        module.symbols[name] = module.image.subspan(symbol.st_value, symbol.st_size);
      }
    } else if (section.sh_type == SHT_RELA) {
      for (const auto& entry :
           table_at<Elf64_Rela>(file, section.sh_offset, section.sh_size / sizeof(Elf64_Rela))) {
        u32 type = ELF64_R_TYPE(entry.r_info);
        if (type != kAbsolute64 && type != kRelative64) fail("unimplemented relocation");
        u64 value = u64(module.image.data()) + entry.r_addend +
                    symbols_in(linked)[ELF64_R_SYM(entry.r_info)].st_value;
        memcpy(&module.image[entry.r_offset], &value, sizeof value);
      }
    }
  }
}

void add_kernels(Node metadata, Module& module) {
  for (Node& entry : metadata.fields["amdhsa.kernels"].items) {
    auto& fields = entry.fields;
    Kernel kernel{
        .name = fields[".name"].text,
        .module = &module,
        .descriptor =
            reinterpret_cast<KernelDescriptor*>(module.symbols.at(fields[".symbol"].text).data()),
        .vgprs = fields[".vgpr_count"].number,
        .max_threads = fields[".max_flat_workgroup_size"].number,
    };
    for (Node& argument : fields[".args"].items) {
      auto& of = argument.fields;
      kernel.arguments.push_back(
          {of[".value_kind"].text, of[".offset"].number, of[".size"].number});
    }
    module.kernels[kernel.name] = kernel;
  }
}

Module* load_elf(const u8* file) {
  const auto header = value_at<Elf64_Ehdr>(file);
  check_target(header);
  const auto segments = table_at<Elf64_Phdr>(file, header.e_phoff, header.e_phnum);
  auto* module = new Module{.image = map_segments(file, segments)};
  module->decoded.resize(module->image.size() / 4);
  link(file, table_at<Elf64_Shdr>(file, header.e_shoff, header.e_shnum), *module);
  for (const auto& segment : segments) {
    if (segment.p_type != PT_NOTE) continue;
    const u8* note = file + segment.p_offset + sizeof(Elf64_Nhdr) + sizeof "AMDGPU\0";
    add_kernels(unpack(note), *module);
  }
  return module;
}

// rocPRIM's kernels come as a zstd-compressed bundle, in one of two versions of the header.
std::vector<u8> decompress(const u8* file) {
  const bool long_sizes = file[4] == 3;
  const u64 header = long_sizes ? 32 : 24;
  const u64 total = long_sizes ? value_at<u64>(file + 8) : value_at<u32>(file + 8);
  std::vector<u8> plain(long_sizes ? value_at<u64>(file + 16) : value_at<u32>(file + 12));
  void* zstd = dlopen("libzstd.so.1", RTLD_NOW);
  if (!zstd) fail("libzstd.so.1 is needed to open XLA's kernels");
  auto* run = reinterpret_cast<size_t (*)(void*, size_t, const void*, size_t)>(
      dlsym(zstd, "ZSTD_decompress"));
  if (run(plain.data(), plain.size(), file + header, total - header) != plain.size())
    fail("a damaged bundle");
  return plain;
}

// After its magic and a count, a bundle lists an offset, a size and a name for each target.
const u8* find_in_bundle(const u8* file) {
  const u8* entry = file + 32;
  for (u64 left = value_at<u64>(file + 24); left--;) {
    string name(reinterpret_cast<const char*>(entry + 24), value_at<u64>(entry + 16));
    if (has(name, target.c_str())) return file + value_at<u64>(entry);
    entry += 24 + name.size();
  }
  fail("the bundle has no code for " + target);
}

}  // namespace

Module* load_module(const void* file) {
  auto* bytes = static_cast<const u8*>(file);
  if (!memcmp(bytes, "CCOB", 4)) return load_module(decompress(bytes).data());
  return load_elf(memcmp(bytes, ELFMAG, SELFMAG) ? find_in_bundle(bytes) : bytes);
}

}  // namespace cdna
