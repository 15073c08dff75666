#include "scatter/radix_sort.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/memory.h"
#include "base/prefetch.h"

namespace lanewise::scatter {

Entry* radix_sort(Entry* entries, Entry* spare, int64_t count, Key largest_key, Team team) {
  if (count < 2) return entries;
  const int64_t chunks = std::clamp<int64_t>(count / 4096, 1, team.threads);
  // More than 2^11 places to write to at once no longer fit in the cache and the TLB.
  const int widest_digit = std::min<int>(11, std::bit_width(uint64_t(count)) - 1);
  const int key_bits = std::bit_width(largest_key);
  const int digit_bits = ceil_div(key_bits, ceil_div(key_bits, widest_digit));
  const Key digits = 1 << digit_bits;
  const Scratch<uint32_t> counters(chunks * digits);

  for (int shift = 0; shift < key_bits; shift += digit_bits, std::swap(entries, spare)) {
    const auto for_each_entry = [&](int64_t chunk, auto visit) {
      uint32_t* own = &counters[chunk * digits];
      const Entry* from = entries + count * chunk / chunks;
      const Entry* end = entries + count * (chunk + 1) / chunks;
      for (const Key mask = digits - 1, low = shift; from < end; ++from) {
        visit(*from, own[(from->key >> low) & mask]);
      }
    };
    parallel_for(team, chunks, [&](int64_t chunk, int) {
      std::fill_n(&counters[chunk * digits], digits, 0);
      for_each_entry(chunk, [](Entry, uint32_t& counter) { ++counter; });
    });
    uint32_t start = 0;
    for (Key digit = 0; digit < digits; ++digit) {
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        start += std::exchange(counters[chunk * digits + digit], start);
      }
    }
    parallel_for(team, chunks, [&](int64_t chunk, int) {
      for_each_entry(chunk, [to = spare](Entry entry, uint32_t& next) {
        // There are too many streams for the hardware to follow, and stores wait in order.
        prefetch(to + next + 8);
        to[next++] = entry;
      });
    });
  }
  return entries;
}

}  // namespace lanewise::scatter
