#include "machine/launch.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <random>

#include "machine/memory.h"

namespace cdna {
namespace {

constexpr u64 kMostInstructionsPerWorkgroup = 1 << 28;

u64 volume(Extent extent) { return u64(extent[0]) * extent[1] * extent[2]; }

// What fresh registers and LDS hold, so that a kernel that relies on zeros goes wrong.
const u8* garbage(std::minstd_rand& random) {
  constexpr u32 kStarts = 4096;
  static const auto words = [] {
    std::vector<u32> all(160 * 1024 / 4 + kStarts);
    std::generate(all.begin(), all.end(), std::mt19937());
    return all;
  }();
  return reinterpret_cast<const u8*>(&words[random() % kStarts]);
}

class Dispatch {
 public:
  Dispatch(const Kernel& kernel, Extent grid, Extent block, u32 dynamic_lds, void** parameters)
      : kernel_(kernel),
        descriptor_(*kernel.descriptor),
        grid_(grid),
        block_(block),
        lds_bytes_(descriptor_.lds_bytes + dynamic_lds),
        packet_{0,
                block[0] | block[1] << 16,
                block[2],
                grid[0] * block[0],
                grid[1] * block[1],
                grid[2] * block[2],
                descriptor_.scratch_bytes,
                lds_bytes_},
        random_(settings.seed) {
    check_limits();
    pack_arguments(parameters, dynamic_lds);
    waves_.resize((volume(block) + kLanes - 1) / kLanes);
    lent[u64(arguments_.data())] = arguments_.size();
    lent[u64(packet_)] = sizeof packet_;
    lent[u64(kernel.module->image.data())] = kernel.module->image.size();
  }

  void run() {
    const u64 total = volume(grid_);
    for (u64 turn = 0; turn < total; turn++) {
      start_workgroup(settings.schedule == kForwards ? turn : total - 1 - turn);
      run_workgroup();
    }
  }

 private:
  void check_limits() const {
    if (volume(block_) > kernel_.max_threads) fail("a workgroup has too many threads");
    if (u64(block_[0]) * grid_[0] >> 32) fail("the grid has 2^32 threads or more");
    if (lds_bytes_ > lds_bytes_per_unit()) fail("a workgroup asks for too much LDS");
    // rocPRIM is built to flush float32 subnormals, but it only sorts.
    bool usual_mode = bits(descriptor_.rsrc1, 19, 12) == 0xf0 || has(kernel_.name, "rocprim");
    if (!usual_mode || !bit(descriptor_.rsrc1, 23))
      fail("only IEEE mode, rounding to nearest with subnormals, is modelled");
  }

  void pack_arguments(void** parameters, u32 dynamic_lds) {
    arguments_.resize(descriptor_.argument_bytes + 256);  // Scalar loads may read past the last.
    for (const auto& [kind, offset, size] : kernel_.arguments) {
      u64 hidden = 0;
      if (has(kind, "hidden_block_count")) hidden = grid_[kind.back() - 'x'];
      if (has(kind, "hidden_group_size")) hidden = block_[kind.back() - 'x'];
      if (has(kind, "hidden_dynamic_lds")) hidden = dynamic_lds;
      if (has(kind, "hidden_grid_dims")) hidden = 3;
      memcpy(&arguments_[offset], has(kind, "hidden_") ? &hidden : *parameters++, size);
    }
  }

  void start_workgroup(u64 index) {
    const u8* contents = garbage(random_);
    workgroup_.lds.assign(contents, contents + lds_bytes_);
    if (settings.find_races) workgroup_.lds_history.assign(lds_bytes_, {});
    workgroup_.number = index + 1;
    workgroup_.barriers_passed = 0;
    const Extent id = {u32(index % grid_[0]), u32(index / grid_[0] % grid_[1]),
                       u32(index / grid_[0] / grid_[1])};
    for (u32 number = 0; number < waves_.size(); number++) start_wave(waves_[number], number, id);
  }

  void start_wave(Wave& wave, u32 number, Extent workgroup_id) {
    const u32 vgprs = std::min(256u, (bits(descriptor_.rsrc1, 5, 0) + 1) * 8);
    memcpy(wave.vgpr, garbage(random_), vgprs * sizeof wave.vgpr[0]);
    memcpy(wave.sgpr, garbage(random_), sizeof wave.sgpr);
    wave.scc = random_() & 1;
    wave.scratch.assign(descriptor_.scratch_bytes * kLanes, 0xcd);
    wave.number = number;
    wave.workgroup = &workgroup_;
    wave.ended = wave.at_barrier = false;

    const u64 threads = volume(block_) - kLanes * number;
    wave.set_pair(kExec, threads >= kLanes ? ~0ull : (1ull << threads) - 1);
    EACH_LANE(l) {
      u32 thread = kLanes * number + l, above = thread / block_[0];
      wave.vgpr[0][l] = thread % block_[0] | above % block_[1] << 10 | above / block_[1] << 20;
    }
    // The code begins with 256 bytes that load the arguments, for firmware that cannot preload
    // them.
    const u32 preloaded = settings.preload_arguments ? bits(descriptor_.preload, 6, 0) : 0;
    wave.pc = u64(&descriptor_) + descriptor_.entry_offset + (preloaded ? 256 : 0);
    set_initial_sgprs(wave, preloaded, workgroup_id);
  }

  void set_initial_sgprs(Wave& wave, u32 preloaded, Extent workgroup_id) const {
    u32 next = 0;
    auto if_asked = [&](int property, u32 registers, u64 value = 0) {
      if (!bit(descriptor_.properties, property)) return;
      if (value) wave.set_pair(next, value);
      next += registers;
    };
    if_asked(0, 4, kScratchDescriptor);
    if_asked(1, 2, u64(packet_));
    if_asked(2, 2);  // The queue
    if_asked(3, 2, u64(arguments_.data()));
    if_asked(4, 2);  // The dispatch's number
    if_asked(5, 2);  // Flat scratch
    if_asked(6, 1);  // The size of scratch memory
    memcpy(wave.sgpr + next, &arguments_[4 * (descriptor_.preload >> 7)], 4 * preloaded);

    next = bits(descriptor_.rsrc2, 5, 1);
    for (int axis = 0; axis < 3; axis++) {
      if (bit(descriptor_.rsrc2, 7 + axis)) wave.sgpr[next++] = workgroup_id[axis];
    }
    // The wave's offset in scratch memory.
    if (target == "gfx90a" && bit(descriptor_.rsrc2, 0))
      wave.sgpr[next + bit(descriptor_.rsrc2, 10)] = 0;
  }

  void run_workgroup() {
    auto any_can_run = [&] { return std::ranges::any_of(waves_, &Wave::can_run); };
    const u64 start = counts.instructions, count = waves_.size();
    while (any_can_run()) {
      for (u64 turn = 0; any_can_run(); turn++) {
        if (settings.schedule == kRandom) {
          Wave& wave = waves_[random_() % count];
          run_wave(wave, 1 + random_() % 40);
        } else {
          run_wave(waves_[settings.schedule == kForwards ? turn % count : count - 1 - turn % count],
                   1 << 24);
        }
        if (counts.instructions - start >= kMostInstructionsPerWorkgroup)
          fail("a workgroup does not end");
      }
      for (Wave& wave : waves_) wave.at_barrier = false;
      workgroup_.barriers_passed++;
    }
  }

  void run_wave(Wave& wave, u64 steps) {
    Module& module = *kernel_.module;
    u64 offset = 0;
    try {
      for (; steps-- && wave.can_run(); counts.instructions++) {
        offset = wave.pc - u64(module.image.data());
        auto& instruction = module.decoded.at(offset / 4);
        if (!instruction) {
          u64 word;
          memcpy(&word, &module.image[offset], sizeof word);
          instruction = std::make_unique<Instruction>(decode(word));
        }
        wave.pc += instruction->bytes;
        instruction->step(wave);
        if (pending_race) {
          if (first_race.empty())
            first_race = kernel_.name + ": " + pending_race + place(wave, offset);
          pending_race = nullptr;
          counts.races++;
        }
      }
    } catch (const std::exception& error) {
      fail(error.what() + place(wave, offset));
    }
  }

  string place(const Wave& wave, u64 offset) const {
    const auto& decoded = kernel_.module->decoded;
    bool known = offset / 4 < decoded.size() && decoded[offset / 4];
    char text[160];
    snprintf(text, sizeof text, ", at 0x%lx (%s) in workgroup %u, wave %u", offset,
             known ? decoded[offset / 4]->name.c_str() : "not decoded", workgroup_.number - 1,
             wave.number);
    return text;
  }

  const Kernel& kernel_;
  const KernelDescriptor& descriptor_;
  const Extent grid_, block_;
  const u32 lds_bytes_;
  const u32 packet_[16];  // HSA's dispatch packet, from which kernels read their sizes.
  std::minstd_rand random_;
  std::vector<u8> arguments_;
  std::vector<Wave> waves_;
  Workgroup workgroup_;
};

}  // namespace

void launch(const Kernel& kernel, Extent grid, Extent block, u32 dynamic_lds, void** parameters) {
  counts.launches++;
  counts.workgroups += volume(grid);
  if (!settings.execute) return;
  try {
    Dispatch(kernel, grid, block, dynamic_lds, parameters).run();
  } catch (const std::exception& error) {
    finish_launch();
    fail(kernel.name + ": " + error.what());
  }
  finish_launch();
}

}  // namespace cdna
