#include "machine/memory.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <unordered_map>

namespace cdna {
namespace {

bool writes(Touch how) { return how == Touch::kWrite || how == Touch::kAtomicWrite; }
bool can_race(Touch how) {
  return settings.find_races && (how == Touch::kRead || how == Touch::kWrite);
}

void copy(void* memory, void* data, u32 size, Touch how) {
  writes(how) ? memcpy(memory, data, size) : memcpy(data, memory, size);
}

struct Range {
  u64 start = 0, size = 0;
  bool holds(u64 address, u32 bytes) const {
    return address >= start && address - start + bytes <= size;
  }
};
Range last_range;

void check_bounds(u64 address, u32 size, Touch how) {
  if (last_range.holds(address, size)) return;
  Range nearest;
  u64 least_gap = ~0ull;
  for (const auto* ranges : {&lent, &allocations}) {
    for (auto [start, bytes] : *ranges) {
      last_range = {start, bytes};
      if (last_range.holds(address, size)) return;
      u64 gap = address < start ? start - address : address - std::min(address, start + bytes);
      if (gap < least_gap) {
        least_gap = gap;
        nearest = last_range;
      }
    }
  }
  fail(string(writes(how) ? "a store" : "a load") + " of " + std::to_string(size) +
       " bytes is out of bounds: offset " + std::to_string(i64(address - nearest.start)) +
       " in a buffer of " + std::to_string(nearest.size));
}

// Two accesses to a byte race if one is a write and nothing orders them. Nothing orders workgroups,
// and only a barrier orders the waves of one.
void check_order(const Access& earlier, const Access& now, const char* kind) {
  if (!earlier.workgroup) return;
  bool same_phase = earlier.barriers_passed == now.barriers_passed;
  if (earlier.workgroup != now.workgroup || (same_phase && earlier.wave != now.wave))
    pending_race = kind;
}

void note_write(History& history, const Access& now, bool changes) {
  if (changes) {
    check_order(history.write, now, "a write races with another wave's write");
    check_order(history.read, now, "a write races with another wave's read");
  }
  history.write = now;
}

void note_read(History& history, const Access& now) {
  check_order(history.write, now, "a read races with another wave's write");
  Access& read = history.read;
  if (read.workgroup && read.workgroup != now.workgroup) {
    read.workgroup = Access::kSeveral;
  } else if (!read.workgroup || read.barriers_passed != now.barriers_passed) {
    read = now;
  } else if (read.wave != now.wave) {
    read.wave = Access::kSeveral;
  }
}

Access access_by(const Wave& wave) {
  return {wave.workgroup->number, wave.number, wave.workgroup->barriers_passed};
}

constexpr u64 kPageBytes = 1024;
std::unordered_map<u64, std::unique_ptr<History[]>> history_pages;
u64 last_page_number;
History* last_page;

History& history_of(u64 address) {
  if (!last_page || last_page_number != address / kPageBytes) {
    last_page_number = address / kPageBytes;
    auto& page = history_pages[last_page_number];
    if (!page) page = std::make_unique<History[]>(kPageBytes);
    last_page = page.get();
  }
  return last_page[address % kPageBytes];
}

}  // namespace

void finish_launch() {
  lent.clear();
  history_pages.clear();
  last_range = {};
  last_page = nullptr;
}

void touch_global(Wave& wave, u64 address, void* data, u32 size, Touch how) {
  check_bounds(address, size, how);
  if (can_race(how)) {
    const Access now = access_by(wave);
    for (u32 i = 0; i < size; i++) {
      History& history = history_of(address + i);
      writes(how) ? note_write(history, now, true) : note_read(history, now);
    }
  }
  copy(reinterpret_cast<void*>(address), data, size, how);
  (writes(how) ? counts.bytes_stored : counts.bytes_loaded) += size;
}

void touch_lds(Wave& wave, u32 address, void* data, u32 size, Touch how) {
  Workgroup& group = *wave.workgroup;
  if (u64(address) + size > group.lds.size()) {
    fail("LDS is out of bounds: offset " + std::to_string(address) + " of " +
         std::to_string(group.lds.size()));
  }
  if (can_race(how)) {
    const Access now = access_by(wave);
    for (u32 i = 0; i < size; i++) {
      History& history = group.lds_history[address + i];
      // When Triton changes a layout, every wave that holds a copy of a value writes it.
      bool changes = static_cast<u8*>(data)[i] != group.lds[address + i];
      writes(how) ? note_write(history, now, changes) : note_read(history, now);
    }
  }
  copy(&group.lds[address], data, size, how);
}

void touch_scratch(Wave& wave, int lane, u64 address, void* data, u32 size, Touch how) {
  u64 per_lane = wave.scratch.size() / kLanes;
  if (address + size > per_lane) fail("a scratch or wild address is out of bounds");
  copy(&wave.scratch[lane * per_lane + address], data, size, how);
}

void touch_flat(Wave& wave, int lane, u64 address, void* data, u32 size, Touch how) {
  if (address < kLdsAperture) return touch_global(wave, address, data, size, how);
  if (address >> 32 == kLdsAperture >> 32) return touch_lds(wave, address, data, size, how);
  touch_scratch(wave, lane, address - kScratchAperture, data, size, how);
}

void LineCounter::add(u64 address, u32 size) {
  if (!settings.count_lines || !last_range.holds(address, size)) return;
  // A GPU's allocator starts each buffer on a line, which the host's does not.
  address -= last_range.start % kLineBytes;
  lines_[used_++] = address / kLineBytes;
  lines_[used_++] = (address + size - 1) / kLineBytes;
}

LineCounter::~LineCounter() {
  std::sort(lines_, lines_ + used_);
  counts.line_bytes += kLineBytes * (std::unique(lines_, lines_ + used_) - lines_);
}

}  // namespace cdna
