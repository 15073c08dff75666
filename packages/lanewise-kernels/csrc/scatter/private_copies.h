// For many indices into a small destination: each chunk of the index sums into its own copy of
// the destination, and the copies are then added in order. The source is read as one stream.
#pragma once

#include "base/memory.h"
#include "scatter/in_order.h"

namespace lanewise::scatter::LANEWISE_ISA {

// Single values into a copy are bound by instructions, so each index is used where it lies
// and no key is made. Stops at a likely run or an index that needs more than a check, and returns
// the position that it reached.
template <class I, bool kPrefetch, class T>
int64_t add_without_keys(const Slice<T>& slice, Acc<T>* sums, const IndexColumn& column,
                         Range range) {
  const I* index = static_cast<const I*>(column.data);
  const T* source = slice.source;
  const uint64_t bound = column.bound;
  const Acc<T> alpha = slice.alpha;
  int64_t at = range.begin;
  constexpr int64_t kAhead = kPrefetch ? kMostAhead : 0;
  for (; at + kRun + kAhead <= range.end; at += kRun) {
    const I* step = index + at;
    // One branch, which a few random rows would otherwise mispredict.
    I differences = 0;
    for (int64_t j = 7; j < kRun; j += 8) differences |= step[j] ^ step[0];
    if (!differences) break;
    for (int64_t line = at; line < at + kRun; line += 16) {
      prefetch_stream(index + line, 16 * sizeof(I));
      prefetch_stream(source + line);
#pragma GCC unroll 16
      for (int j = 0; j < 16; ++j) {
        const uint64_t row = int64_t(index[line + j]);
        if (row >= bound) [[unlikely]] {
          return line + j;
        }
        if constexpr (kPrefetch) {  // Of an index that is not checked yet, which cannot fault.
          const uintptr_t coming = uintptr_t(index[line + j + kAhead]) * sizeof(Acc<T>);
          __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(sums) + coming));
        }
        sums[row] += alpha * widen(source[line + j]);
      }
    }
  }
  return at;
}

template <class T>
void add_chunk(const Problem& problem, Window window, const Slice<T>& slice, Sums<T> sums,
               Range chunk) {
  const KeyReader reader(problem, window);
  const IndexColumn& column = problem.indices.front();
  Key keys[kKeyBlock + kMostAhead];
  if (slice.width == 1 && slice.source_stride == 1 && reader.keys_are_the_index()) {
    const auto add = column.is_int64 ? (sums.cached ? add_without_keys<int64_t, false, T>
                                                    : add_without_keys<int64_t, true, T>)
                                     : (sums.cached ? add_without_keys<int32_t, false, T>
                                                    : add_without_keys<int32_t, true, T>);
    for (int64_t at = chunk.begin; at < chunk.end;) {
      at = add(slice, sums.data, column, {at, chunk.end});
      const int64_t size = std::min(kKeyBlock, chunk.end - at);
      reader.read({at, at + size}, keys);
      add_in_order<false>(slice, sums, {keys, nullptr, at, size});
      at += size;
    }
    return;
  }
  // The keys run ahead of the sums, for prefetching; the surplus carries over to the next block.
  for (int64_t begin = chunk.begin, surplus = 0; begin < chunk.end; begin += kKeyBlock) {
    const int64_t size = std::min(kKeyBlock, chunk.end - begin), held = surplus;
    surplus = std::min(kMostAhead, chunk.end - begin - size);
    reader.read({begin + held, begin + size + surplus}, keys + held);
    add_in_order<false>(slice, sums, {keys, nullptr, begin, size, surplus});
    std::memcpy(keys, keys + kKeyBlock, kMostAhead * sizeof(Key));
  }
}

template <class T>
void sum_in_private_copies(const Problem& problem, Window window, const Plan& plan) {
  const int64_t width = problem.width, copies = plan.parts;
  const int64_t copy_rows = window.rows + 1;  // The last takes dropped entries.
  const int64_t copy_size = copy_rows * width;
  const Scratch<Acc<T>> all_copies(problem.outer * copies * copy_size);

  parallel_for(plan.team, problem.outer * copies, [&](int64_t task, int) {
    const Slice<T> slice(problem, window, task / copies);
    const Range chunk = part_of(problem.count, task % copies, copies);
    Acc<T>* copy = &all_copies[task * copy_size];
    std::fill_n(copy, copy_size, kNoSum);
    with_unshared_sums<T>(copy, copy_rows, width, width, chunk.size(),
                          [&](Sums<T> sums) { add_chunk(problem, window, slice, sums, chunk); });
  });

  const int64_t block_rows = ceil_div(4096, width), blocks = ceil_div(window.rows, block_rows);
  parallel_for(plan.team, problem.outer * blocks, [&](int64_t task, int) {
    const int64_t outer = task / blocks;
    const Range rows = block_of(window.rows, task % blocks, block_rows);
    Acc<T>* total = &all_copies[outer * copies * copy_size + rows.begin * width];
    for (int64_t copy = 1; copy < copies; ++copy) {
      add_row(total, total + copy * copy_size, rows.size() * width);
    }
    add_rows_to_dest(Slice<T>(problem, window, outer), rows, total);
  });
}

}  // namespace lanewise::scatter::LANEWISE_ISA
