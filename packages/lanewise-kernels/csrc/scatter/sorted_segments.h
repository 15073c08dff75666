// For wide rows: sort the entries by row, cut them into equal tiles whatever the runs, and sum
// each run in a small buffer. Each destination row is read and written once, and a hot row is
// shared by all the threads.
#pragma once

#include <atomic>

#include "base/memory.h"
#include "scatter/runs.h"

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

// Adds the tile's whole runs to dest. A run that began in an earlier tile is summed into `head`,
// and one that begins here and goes on into `tail`.
template <class T>
void sum_tile(const Slice<T>& slice, const SortedEntries& sorted, Range tile, Acc<T>* head,
              Acc<T>* tail) {
  Range whole = tile;
  while (whole.begin < tile.end && sorted.run_crosses(whole.begin)) ++whole.begin;
  while (whole.end > whole.begin && sorted.run_crosses(whole.end)) --whole.end;
  Runs<T> runs(slice, sorted.data, sorted.size);
  if (tile.begin < whole.begin) runs.sum_into(head, {tile.begin, whole.begin});
  runs.add_to_dest(whole);
  if (whole.end < tile.end) runs.sum_into(tail, {whole.end, tile.end});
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
