// Check an index, and sort it into segments.
#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

#include "base/memory.h"
#include "base/prefetch.h"
#include "scatter/radix_sort.h"
#include "segment/segment.h"

namespace lanewise::segment {
namespace {

constexpr int64_t kBlock = 1 << 14;
// Up to here one pass sorts faster than several, since its counters stay in the cache.
constexpr int64_t kMostCounters = 1 << 19;
// Stores that miss the cache are served one at a time, unless their lines were asked for.
constexpr int64_t kEntriesAhead = 32;

template <class Fn>
void for_each_block(Team team, int64_t count, Fn fn) {
  parallel_for(team, ceil_div(count, kBlock), [&](int64_t block, int) {
    fn(block * kBlock, std::min(count, (block + 1) * kBlock));
  });
}

template <class I>
void read_block(const Index& index, int64_t begin, int64_t end, int32_t* __restrict keys) {
  const I* __restrict values = static_cast<const I*>(index.data);
  const int64_t stride = index.stride, size = index.size;
  uint64_t signs = 0;  // Its top bit is set by any value below 0 or above size - 1.
  for (int64_t i = begin; i < end; ++i) {
    const uint64_t value = int64_t{values[i * stride]};
    signs |= value | (size - 1 - value);
    keys[i] = value;
  }
  for (int64_t i = begin; signs >> 63 && i < end; ++i) {
    const int64_t value = values[i * stride];
    if (value < 0 || value >= size) {
      if (!index.drop_out_of_range) {
        throw std::out_of_range(index.name + " " + std::to_string(value) +
                                " is out of bounds for size " + std::to_string(size));
      }
      keys[i] = size;
    }
  }
}

void offsets_from_ranked(const Segments& s, Team team) {
  for_each_block(team, s.count + 1, [&](int64_t begin, int64_t end) {
    int64_t next = begin ? s.ranked[begin - 1] + int64_t{1} : 0;
    for (int64_t i = begin; i < end; ++i) {
      for (const int64_t key = i < s.count ? s.ranked[i] : s.size; next <= key;) {
        s.offsets[next++] = i;
      }
    }
  });
}

void counting_sort(const Segments& s, Team team) {
  const int64_t slots = s.size + 1;
  const int64_t chunks = std::clamp<int64_t>(s.count / std::max(slots, kBlock), 1, team.threads);
  const int64_t pitch = slots + 16;  // No two chunks count in one cache line.
  const Scratch<int32_t> counters(chunks * pitch);
  // `visit` gets an entry, its counter, and the counter of an entry that is soon to come.
  const auto for_each_entry = [&](int64_t chunk, auto visit) {
    int32_t* own = &counters[chunk * pitch];
    const int32_t* keys = s.keys;
    const int64_t end = s.count * (chunk + 1) / chunks;
    for (int64_t i = s.count * chunk / chunks; i < end; ++i) {
      visit(i, own[keys[i]], own[keys[std::min(i + kEntriesAhead, end - 1)]]);
    }
  };
  parallel_for(team, chunks, [&](int64_t chunk, int) {
    std::fill_n(&counters[chunk * pitch], slots, 0);
    for_each_entry(chunk, [](int64_t, int32_t& counter, int32_t) { ++counter; });
  });
  for (int64_t key = 0, start = 0; key < slots; ++key) {
    s.offsets[key] = start;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      start += std::exchange(counters[chunk * pitch + key], start);
    }
  }
  parallel_for(team, chunks, [&](int64_t chunk, int) {
    for_each_entry(chunk, [order = s.order](int64_t i, int32_t& next, int32_t coming) {
      prefetch(order, coming);
      order[next++] = i;
    });
  });
  for_each_block(team, s.count, [&](int64_t begin, int64_t end) {
    // Mark where each segment begins, then carry the marks forward: no branch to mispredict.
    std::fill(s.ranked + begin, s.ranked + end, 0);
    for (int64_t key = s.keys[s.order[begin]]; key < slots && s.offsets[key] < end; ++key) {
      s.ranked[std::max<int64_t>(s.offsets[key], begin)] = key;
    }
    std::partial_sum(s.ranked + begin, s.ranked + end, s.ranked + begin,
                     [](int32_t a, int32_t b) { return std::max(a, b); });
  });
}

void sort_by_digits(const Segments& s, Team team) {
  const Scratch<scatter::Entry> entries(2 * s.count);
  for_each_block(team, s.count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) entries[i] = {uint32_t(s.keys[i]), uint32_t(i)};
  });
  const scatter::Entry* sorted =
      scatter::radix_sort(entries.data(), &entries[s.count], s.count, s.size, team);
  for_each_block(team, s.count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      s.ranked[i] = sorted[i].key;
      s.order[i] = sorted[i].position;
    }
  });
  offsets_from_ranked(s, team);
}

}  // namespace

bool read_keys(const Index& index, int32_t* keys, Team team) {
  if (std::max(index.count, index.size) > kMaxCount) {
    throw std::length_error("more than 2^31 - 1 entries or segments");
  }
  std::atomic<bool> ascending = true;
  for_each_block(team, index.count, [&](int64_t begin, int64_t end) {
    (index.is_int64 ? read_block<int64_t> : read_block<int32_t>)(index, begin, end, keys);
    if (ascending && !std::is_sorted(keys + begin, keys + end)) ascending = false;
  });
  for (int64_t i = kBlock; ascending && i < index.count; i += kBlock) {
    ascending = keys[i - 1] <= keys[i];
  }
  return ascending;
}

void prepare(const Index& index, const Segments& s, Team team) {
  if (read_keys(index, s.keys, team)) {
    for_each_block(team, s.count, [&](int64_t begin, int64_t end) {
      std::iota(s.order + begin, s.order + end, begin);
      std::copy(s.keys + begin, s.keys + end, s.ranked + begin);
    });
    offsets_from_ranked(s, team);
  } else if (s.size <= kMostCounters) {
    counting_sort(s, team);
  } else {
    sort_by_digits(s, team);
  }
}

}  // namespace lanewise::segment
