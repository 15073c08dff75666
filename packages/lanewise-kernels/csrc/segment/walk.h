// The one loop of every fold over segments. What is folded is its parameter.
//
// The sorted entries are cut into pieces of bounded work. A piece holds whole segments, or one part
// of a long one, whose parts are then merged in pairs. The cuts depend on the index and the width
// alone, so the bits are the same at any thread count.
#pragma once

#include <algorithm>
#include <vector>

#include "base/memory.h"
#include "base/vec.h"
#include "segment/segment.h"

namespace lanewise::segment::LANEWISE_ISA {

using namespace lanewise::LANEWISE_ISA;

constexpr int64_t kMostEntries = 2048;  // Of a piece.
constexpr int64_t kMostAhead = 64;
// Entries that are folded one after another. Rounding errors grow with it.
constexpr int64_t kLongestRun = 256;

// A piece's rows stay in the second-level cache between the passes over their columns.
inline int64_t piece_entries(int64_t width) {
  return std::clamp<int64_t>((1 << 16) / width, 64, kMostEntries);
}

// Rows to look ahead so that about 8 KiB are on their way.
inline int64_t rows_ahead(int64_t row_bytes) {
  return std::clamp<int64_t>(8192 / row_bytes, 4, kMostAhead);
}

// The portable code is only a fallback, and not worth the time that long blocks take to compile.
constexpr int kMostVectors = kVecBytes == 16 ? 2 : 256 / kVecBytes;

// How a vector of columns is read and written: all of its lanes, or the first few.
struct AllLanes {
  template <class T>
  LANEWISE_INLINE Vec<T> read(const T* from) const {
    return load(from);
  }
  template <class T>
  LANEWISE_INLINE void write(T* to, Vec<T> values) const {
    store(to, values);
  }
};

struct FirstLanes {
  int count;
  template <class T>
  LANEWISE_INLINE Vec<T> read(const T* from) const {
    return load(from, count);
  }
  template <class T>
  LANEWISE_INLINE void write(T* to, Vec<T> values) const {
    store(to, values, count);
  }
};

// Calls fn.operator()<K>(column, lanes) for blocks of K vectors that cover the columns.
template <class T, int kMost, class Fn>
LANEWISE_INLINE void for_each_block(int64_t column, int64_t end, Fn&& fn) {
  for (; column + kMost * kLanes<T> <= end; column += kMost * kLanes<T>) {
    fn.template operator()<kMost>(column, AllLanes{});
  }
  if (column == end) return;
  if constexpr (kMost > 1) {
    for_each_block<T, kMost / 2>(column, end, fn);
  } else {
    fn.template operator()<1>(column, FirstLanes{int(end - column)});
  }
}

// The typed messages.
template <class T>
struct Rows {
  explicit Rows(const Messages& m)
      : values(static_cast<const T*>(m.values)),
        weights(m.weight ? static_cast<const Acc<T>*>(m.weight) : &kOne),
        width(m.width),
        weight_stride(m.weight ? m.heads : 0) {}

  LANEWISE_INLINE Acc<T> weight(int64_t entry, int64_t head) const {
    return weights[entry * weight_stride + head];
  }

  // As a tensor of messages would hold it, which decides what ties.
  LANEWISE_INLINE Vec<T> rounded(Vec<T> message) const {
    return sizeof(T) == 2 && weight_stride ? unpack<T>(pack<T>(message)) : message;
  }

  static constexpr Acc<T> kOne = 1;
  const T* values;
  const Acc<T>* weights;
  int64_t width, weight_stride;
};

// Hides a sum's terms from the compiler, which would otherwise keep an index for each vector of a
// block, in more registers than there are, instead of one address and constant displacements.
LANEWISE_INLINE int64_t opaque(int64_t value) {
  asm("" : "+r"(value));
  return value;
}

// Where a fold is. `row` and `own` are the offsets of a block of columns, in the entry's gathered
// row and in the segment's row, and `column` is within the block.
struct At {
  int64_t entry, row, own, head, column;
};

struct Piece {
  int64_t first_segment, end_segment;
  int64_t begin, end;  // In the sorted entries.
  int64_t part = -1;   // Numbers the parts of all long segments.
};

inline std::vector<Piece> cut(const Segments& s, int64_t most) {
  const int64_t longest = std::min(most, kLongestRun);
  const auto is_long = [&](int64_t i) { return s.offsets[i + 1] - s.offsets[i] > longest; };
  std::vector<Piece> pieces;
  for (int64_t first = 0, next, parts = 0; first < s.size; first = next) {
    const int64_t begin = s.offsets[first], limit = std::min(first + most, s.size);
    next = first + 1;
    if (is_long(first)) {
      for (int64_t at = begin, end = s.offsets[next]; at < end; at += longest) {
        pieces.push_back({first, next, at, std::min(at + longest, end), parts++});
      }
    } else {
      while (next < limit && s.offsets[next + 1] - begin <= most && !is_long(next)) ++next;
      pieces.push_back({first, next, begin, s.offsets[next]});
    }
  }
  return pieces;
}

// A Fold has: State, for one vector of columns; kVectors, how many states fit in the registers;
// start(), fetch(offset), add(state, at, lanes) and merge(state, later). Then either
// fetch_result(offset) and finish(state, offset, entries, lanes) write the segment's row, or, with
// kWritesEntries, settle(state) and write(state, at, lanes) write a row for each entry.
template <class T, class Fold>
class Walk {
  using State = typename Fold::State;

 public:
  Walk(const Fold& fold, const Messages& messages, const Segments& segments)
      : fold_(fold),
        messages_(messages),
        segments_(segments),
        head_width_(messages.width / messages.heads),
        head_states_(ceil_div(head_width_, kLanes<T>)) {}

  void run(Team team) {
    const std::vector<Piece> pieces = cut(segments_, piece_entries(messages_.width));
    std::vector<Piece> parts;
    std::ranges::copy_if(pieces, std::back_inserter(parts), [](auto& p) { return p.part >= 0; });
    const int64_t states = head_states_ * messages_.heads;
    const Scratch<State> partial(parts.size() * states);

    parallel_for(team, pieces.size(), [&](int64_t task, int) {
      const Piece& piece = pieces[task];
      visit(piece, true, piece.part < 0 ? nullptr : &partial[piece.part * states]);
    });
    const auto leads = [&](const Piece& p) {
      return p.begin == segments_.offsets[p.first_segment];
    };
    parallel_for(team, parts.size(), [&](int64_t first, int) {
      if (!leads(parts[first])) return;
      State* total = &partial[first * states];
      int64_t end = first + 1;
      while (end < std::ssize(parts) && !leads(parts[end])) ++end;
      for (int64_t step = 1; first + step < end; step *= 2) {
        for (int64_t left = first; left + step < end; left += 2 * step) {
          State* own = &partial[left * states];
          for (int64_t i = 0; i < states; ++i) fold_.merge(own[i], own[step * states + i]);
        }
      }
      if constexpr (Fold::kWritesEntries) {
        while (--end > first) std::copy_n(total, states, &partial[end * states]);
      } else {
        visit(parts[first], false, total);
      }
    });
    if constexpr (Fold::kWritesEntries) {
      parallel_for(team, parts.size(),
                   [&](int64_t part, int) { visit(parts[part], false, &partial[part * states]); });
    }
  }

 private:
  // Folds and finishes a piece. With `kept` states it only folds into them, or finishes from them.
  __attribute__((noinline)) void visit(const Piece piece, const bool folds, State* kept) const {
    const Fold fold = fold_;  // A copy, which no store can alias.
    const int64_t width = messages_.width, heads = messages_.heads, head_width = head_width_;
    const int64_t size = piece.end - piece.begin;
    const int64_t ahead = rows_ahead(std::min<int64_t>(width, 256) * sizeof(T));
    const int32_t* entries = segments_.order + piece.begin;
    int64_t rows[kMostEntries + kMostAhead];
    find_rows(piece, ahead, rows);

    for (int64_t segment = piece.first_segment; segment < piece.end_segment; ++segment) {
      const int64_t from = segments_.offsets[segment], to = segments_.offsets[segment + 1];
      const int64_t begin = std::max<int64_t>(from - piece.begin, 0);
      const int64_t end = std::min(to - piece.begin, size), own = segment * width;
      for (int64_t head = 0; head < heads; ++head) {
        const int64_t first = head * head_width;
        const auto block = [&]<int K>(int64_t column, auto lanes) __attribute__((always_inline)) {
          const auto at = [&](int64_t i, int k) {
            return At{entries[i], opaque(rows[i] + column), own + column, head, k * kLanes<T>};
          };
          const auto held = [&](int k) -> State& {
            return kept[head * head_states_ + (column - first) / kLanes<T> + k];
          };
          State states[K];
#pragma GCC unroll 8
          for (int k = 0; k < K; ++k) states[k] = folds ? fold.start() : held(k);
          for (int64_t i = folds ? begin : end; i < end; ++i) {
#pragma GCC unroll 8
            for (int k = 0; k < K; ++k) {
              if (k * kLanes<T> * sizeof(T) % 64 == 0)
                fold.fetch(opaque(rows[i + ahead] + column) + k * kLanes<T>);
              fold.add(states[k], at(i, k), lanes);
            }
          }
          if constexpr (!Fold::kWritesEntries) {
#pragma GCC unroll 8
            for (int k = 0; k < K; k += 64 / kVecBytes)
              fold.fetch_result(own + column + k * kLanes<T>);
          }
          if constexpr (requires { fold.is_plain(); } && K > 1) {
            if (!kept && fold.is_plain()) {
#pragma GCC unroll 8
              for (int k = 0; k < K; ++k) store(fold.out + own + column + k * kLanes<T>, states[k]);
              return;
            }
          }
          // Through memory, so that the rest is compiled once and not for each vector.
          State folded[K];
#pragma GCC unroll 8
          for (int k = 0; k < K; ++k) folded[k] = states[k];
#pragma GCC unroll 1
          for (int k = 0; k < K; ++k) {
            if (folds && kept) {
              held(k) = folded[k];
            } else if constexpr (Fold::kWritesEntries) {
              const State settled = fold.settle(folded[k]);
              for (int64_t i = begin; i < end; ++i) fold.write(settled, at(i, k), lanes);
            } else {
              fold.finish(folded[k], own + column + k * kLanes<T>, to - from, lanes);
            }
          }
        };
        for_each_block<T, std::min(Fold::kVectors, kMostVectors)>(first, first + head_width, block);
      }
    }
  }

  // In a loop of its own, so that its cache misses overlap.
  void find_rows(const Piece& piece, int64_t ahead, int64_t* rows) const {
    const int32_t *entries = segments_.order + piece.begin, *gather = messages_.gather;
    const int64_t size = piece.end - piece.begin, width = messages_.width;
    const Rows<T> typed(messages_);
    for (int64_t i = 0; i < size; ++i) {
      rows[i] = (gather ? gather[entries[i]] : entries[i]) * width;
      prefetch(typed.weights + entries[i] * typed.weight_stride);
    }
    std::fill_n(rows + size, ahead, size ? rows[size - 1] : 0);
    for (int64_t i = 0; i < std::min(ahead, size); ++i) {
      for (int64_t column = 0; column < std::min<int64_t>(width, 256); column += 16) {
        fold_.fetch(rows[i] + column);
      }
    }
  }

  const Fold fold_;
  const Messages messages_;
  const Segments segments_;
  const int64_t head_width_, head_states_;
};

template <class T, class Fold>
void walk(const Fold& fold, const Messages& messages, const Segments& segments, Team team) {
  if (messages.width) Walk<T, Fold>(fold, messages, segments).run(team);
}

}  // namespace lanewise::segment::LANEWISE_ISA
