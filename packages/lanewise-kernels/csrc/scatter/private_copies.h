// For many indices into a small destination: each chunk of the index sums into its own copy of
// the destination, and the copies are then added in order. The source is read as one stream.
#pragma once

#include "base/memory.h"
#include "scatter/without_keys.h"

namespace lanewise::scatter::LANEWISE_ISA {

template <class T>
void add_chunk(const Problem& problem, Window window, const Slice<T>& slice, Sums<T> sums,
               Range chunk) {
  const KeyReader reader(problem, window);
  Key keys[kKeyBlock + kMostAhead];
  if (const auto add = keyless_loop(problem, window, slice, sums.cached)) {
    for (int64_t at = chunk.begin; at < chunk.end;) {
      at = add(problem, slice, sums.data, {at, chunk.end});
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

  // Narrow rows are totalled on the stack, so that the first copy is not written back to memory.
  constexpr int64_t kBlock = 2048;
  const int64_t block_rows = std::max<int64_t>(kBlock / width, 1);
  const int64_t blocks = ceil_div(window.rows, block_rows);
  parallel_for(plan.team, problem.outer * blocks, [&](int64_t task, int) {
    const int64_t outer = task / blocks;
    const Range rows = block_of(window.rows, task % blocks, block_rows);
    const int64_t size = rows.size() * width;
    Acc<T>* first = &all_copies[outer * copies * copy_size + rows.begin * width];
    alignas(64) Acc<T> stack[kBlock];
    Acc<T>* total = copies > 1 && size <= kBlock ? stack : first;
    for (int64_t copy = 1; copy < copies; ++copy) {
      const Acc<T>* so_far = copy == 1 ? first : total;
      const Acc<T>* next = first + copy * copy_size;
      for (int64_t i = 0; i < size; ++i) total[i] = so_far[i] + next[i];
    }
    add_rows_to_dest(Slice<T>(problem, window, outer), rows, total);
  });
}

}  // namespace lanewise::scatter::LANEWISE_ISA
