// For wide rows: sort the entries by row, cut them into equal tiles whatever the runs, and sum
// each run in a small buffer. Each destination row is read and written once, and a hot row is
// shared by all the threads.
#pragma once

#include <atomic>

#include "base/memory.h"
#include "scatter/radix_sort.h"
#include "scatter/rows.h"

namespace lanewise::scatter::LANEWISE_ISA {

class SortedEntries {
 public:
  SortedEntries(const Problem& problem, Window window, Team team) : storage_(2 * problem.count) {
    const int64_t count = problem.count;
    const KeyReader reader(problem, window);
    Entry* entries = storage_.data();
    constexpr int64_t kBlock = 4096;
    std::atomic<bool> ascending = true;
    parallel_for(team, ceil_div(count, kBlock), [&](int64_t task, int) {
      // One key more than the block, to see the step to the next.
      const Range block = block_of(count, task, kBlock);
      const Range read{block.begin, std::min(block.end + 1, count)};
      Key keys[kBlock + 1];
      reader.read(read, keys);
      for (int64_t i = 0; i < block.size(); ++i) {
        entries[block.begin + i] = {keys[i], uint32_t(block.begin + i)};
      }
      if (ascending && !std::is_sorted(keys, keys + read.size())) ascending = false;
    });
    data = ascending ? entries : radix_sort(entries, entries + count, count, window.rows, team);
    const auto kept = [&](Entry entry) { return entry.key < window.rows; };
    size = std::partition_point(data, data + count, kept) - data;
  }

  // Whether the entries on either side of a cut belong to one run.
  bool run_crosses(int64_t cut) const {
    return cut > 0 && cut < size && data[cut - 1].key == data[cut].key;
  }

  const Entry* data;
  int64_t size;  // Without the dropped entries, which sort last.

 private:
  Scratch<Entry> storage_;
};

// For runs: four streams from memory at once, and a quarter of the stores.
template <class T>
LANEWISE_INLINE void add_four_rows(Acc<T>* sums, const T* const (&rows)[4],
                                   const T* const (&later)[4], int64_t width, Acc<T> alpha) {
  int64_t c = 0;
  for (; c + kLanes<T> <= width; c += kLanes<T>) {
    Vec<T> total = load(sums + c);
    for (int j = 0; j < 4; ++j) {
      __builtin_prefetch(later[j] + c);
      total += alpha * load(rows[j] + c);
    }
    store(sums + c, total);
  }
  for (int j = 0; j < 4; ++j) {
    __builtin_prefetch(later[j] + width - 1);  // A row that is not aligned ends in one more line.
    if (c < width) add_tail<kLanes<T> / 2>(sums + c, rows[j] + c, width, alpha);
  }
}

// Adds the tile's whole runs to dest. A run that began in an earlier tile is summed into `head`,
// and one that begins here and goes on into `tail`.
template <class T>
void sum_tile(const Slice<T> slice, const SortedEntries& sorted, Range tile, Acc<T>* head,
              Acc<T>* tail) {
  const Entry* entries = sorted.data;
  const int64_t width = slice.width, ahead = prefetch_distance<T>(width), last = sorted.size - 1;
  const bool dense = slice.column_stride == 1;
  const auto row = [&](int64_t i) {
    return slice.source + entries[i].position * slice.source_stride;
  };
  const auto coming = [&](int64_t i) {
    i = std::min(i + ahead, last);
    return Coming<T, T>{row(i), slice.dest + entries[i].key * slice.dest_stride};
  };
  const int64_t lead = std::max(ahead, std::clamp<int64_t>(2 * ahead, 4, 16));
  // Even a cut run is summed here: its partial row lies beside those of other threads.
  alignas(64) Acc<T> sums[kColumnBlock];
  for (int64_t i = tile.begin, end; i < tile.end; i = end) {
    const Key key = entries[i].key;
    for (end = i + 1; end < tile.end && entries[end].key == key;) ++end;
    Acc<T>* partial = i == tile.begin && sorted.run_crosses(i)     ? head
                      : end == tile.end && sorted.run_crosses(end) ? tail
                                                                   : nullptr;
    T* dest = slice.dest + key * slice.dest_stride;
    if (end == i + 1 && !partial && dense) {
      add_row(dest, row(i), width, slice.alpha, coming(i));
      continue;
    }
    std::fill_n(sums, width, kNoSum);
    for (; dense && i + 4 <= end; i += 4) {
      const T *rows[4], *later[4];
      for (int j = 0; j < 4; ++j) {
        rows[j] = row(i + j);
        later[j] = row(std::min(i + lead + j, last));
      }
      add_four_rows(sums, rows, later, width, slice.alpha);
    }
    for (; i < end; ++i) {
      if (dense) {
        add_row(sums, row(i), width, slice.alpha, coming(i));
      } else {
        add_strided_row(sums, row(i), slice.column_stride, width, slice.alpha);
      }
    }
    if (partial) {
      std::copy_n(sums, width, partial);
    } else {
      add_row(dest, sums, width);
    }
  }
}

template <class T>
void sum_sorted_segments(const Problem& problem, Window window, const Plan& plan) {
  const SortedEntries sorted(problem, window, plan.team);
  const int64_t width = problem.width, tiles = std::min(plan.parts, sorted.size);
  const int64_t blocks = ceil_div(width, kColumnBlock);
  const Scratch<Acc<T>> partials(tiles > 1 ? problem.outer * tiles * 2 * width : 0);

  // Calls fn with the tile's number, a slice narrowed to one block of columns, and its head row.
  const auto for_each_tile = [&](auto fn) {
    parallel_for(plan.team, problem.outer * tiles * blocks, [&](int64_t task, int) {
      const int64_t outer_tile = task / blocks;
      const Range columns = block_of(width, task % blocks, kColumnBlock);
      Slice<T> slice(problem, window, outer_tile / tiles);
      slice.dest += columns.begin;
      slice.source += columns.begin * slice.column_stride;
      slice.width = columns.size();
      fn(outer_tile % tiles, slice, partials.data() + outer_tile * 2 * width + columns.begin);
    });
  };
  const auto entries_of = [&](int64_t tile) { return part_of(sorted.size, tile, tiles); };

  for_each_tile([&](int64_t tile, const Slice<T>& slice, Acc<T>* head) {
    sum_tile(slice, sorted, entries_of(tile), head, head + width);
  });
  if (tiles <= 1) return;
  // The tile in which a cut run begins collects the heads of the tiles that continue it.
  for_each_tile([&](int64_t tile, const Slice<T>& slice, Acc<T>* head) {
    const Range own = entries_of(tile);
    const Key key = sorted.data[own.end - 1].key;
    if (!sorted.run_crosses(own.end) || (own.begin > 0 && sorted.data[own.begin - 1].key == key)) {
      return;
    }
    Acc<T>* total = head + width;
    while (++tile < tiles && sorted.data[entries_of(tile).begin].key == key) {
      add_row(total, head += 2 * width, slice.width);
    }
    add_row(slice.dest + key * slice.dest_stride, total, slice.width);
  });
}

}  // namespace lanewise::scatter::LANEWISE_ISA
