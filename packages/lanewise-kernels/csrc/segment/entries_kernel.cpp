// The kernels that give one row for each entry.
#include "base/vec_math.h"
#include "segment/walk.h"

namespace lanewise::segment::LANEWISE_ISA {
namespace {

template <class T>
struct Softmax {
  // The total is of exp(value - largest).
  struct State {
    Vec<T> largest, total;
  };
  static constexpr int kVectors = 1;
  static constexpr bool kWritesEntries = true;

  // Not from minus infinity, whose difference from itself would spoil a total that may yet count.
  LANEWISE_INLINE State start() const {
    return {splat<T>(std::numeric_limits<Acc<T>>::lowest()), Vec<T>{}};
  }
  LANEWISE_INLINE void fetch(int64_t at) const {
    prefetch(values + at);
    prefetch(out + at);
  }
  LANEWISE_INLINE void add(State& state, At at, auto lanes) const {
    const Vec<T> value = lanes.read(values + at.row + at.column);
    // Zero times infinity is NaN, which is the softmax of a segment that holds plus infinity.
    merge(state, {value, value > 0 ? value * 0 + 1 : splat<T>(1)});
  }
  // One of the two factors is 1, so one exponential serves.
  LANEWISE_INLINE void merge(State& state, State later) const {
    const Vec<T> rise = later.largest - state.largest;
    const auto rises = rise > 0;
    const Vec<T> factor = exp_nonpositive<Acc<T>>(rises ? -rise : rise);
    state.total = rises ? state.total * factor + later.total : state.total + later.total * factor;
    state.largest = rises ? later.largest : state.largest;
  }
  LANEWISE_INLINE State settle(State state) const { return {state.largest, 1 / state.total}; }
  LANEWISE_INLINE void write(State settled, At at, auto lanes) const {
    const Vec<T> below = lanes.read(values + at.row + at.column) - settled.largest;
    lanes.write(out + at.row + at.column, exp_nonpositive<Acc<T>>(below) * settled.total);
  }

  const T* values;
  T* out;
};

template <class T>
struct SoftmaxBackward {
  using State = Vec<T>;
  static constexpr int kVectors = 2;
  static constexpr bool kWritesEntries = true;

  LANEWISE_INLINE State start() const { return State{}; }
  LANEWISE_INLINE void fetch(int64_t at) const {
    prefetch(output + at);
    prefetch(grad + at);
    prefetch(out + at);
  }
  LANEWISE_INLINE void add(State& dot, At at, auto lanes) const {
    dot += lanes.read(output + at.row + at.column) * lanes.read(grad + at.row + at.column);
  }
  void merge(State& dot, State later) const { dot += later; }
  LANEWISE_INLINE State settle(State dot) const { return dot; }
  LANEWISE_INLINE void write(State dot, At at, auto lanes) const {
    const int64_t i = at.row + at.column;
    lanes.write(out + i, lanes.read(output + i) * (lanes.read(grad + i) - dot));
  }

  const T *output, *grad;
  T* out;
};

// A segment's row as its entries receive it.
template <class T, bool kMasked>
struct Received {
  using Share = std::conditional_t<kMasked, Acc<T>, T>;

  explicit Received(const Shares& s)
      : shares(static_cast<const Share*>(s.rows)), extremes(static_cast<const T*>(s.extremes)) {}

  LANEWISE_INLINE void fetch(int64_t at) const {
    prefetch(shares + at);
    if (kMasked) prefetch(extremes + at);
  }
  // A product and not a choice, so that a share which is not finite reaches all, as in torch.
  LANEWISE_INLINE Vec<T> by(Vec<T> message, int64_t at, auto lanes) const {
    if constexpr (!kMasked) return lanes.read(shares + at);
    const auto won = message == lanes.read(extremes + at);
    return (won ? splat<T>(1) : Vec<T>{}) * lanes.read(shares + at);
  }

  const Share* shares;
  const T* extremes;
};

// Calls fn(received, begin, end) for runs of the entries, in parallel.
template <class T, class Fn>
void for_each_run(const Messages& m, int64_t count, const Shares& shares, Team team, Fn fn) {
  const int64_t run = std::max<int64_t>((1 << 19) / std::max<int64_t>(m.width, 32), 1);
  parallel_for(team, ceil_div(count, run), [&](int64_t task, int) {
    const int64_t begin = task * run, end = std::min(count, begin + run);
    shares.extremes ? fn(Received<T, true>(shares), begin, end)
                    : fn(Received<T, false>(shares), begin, end);
  });
}

// In the entries' own order, so that the fresh output is written as a stream.
template <class T, bool kMasked>
void spread_run(const Received<T, kMasked> received, const Rows<T> rows, const Segments s, T* out,
                int64_t begin, int64_t end) {
  const int64_t width = rows.width, ahead = rows_ahead(width * sizeof(T));
  for (int64_t entry = begin; entry < end; ++entry) {
    const int64_t key = s.keys[entry], coming = s.keys[std::min(entry + ahead, end - 1)];
    if (key == s.size) {
      std::fill_n(out + entry * width, width, T{});
      continue;
    }
    for_each_block<T, 1>(0, width, [&]<int>(int64_t column, auto lanes) {
      const int64_t at = entry * width + column;
      received.fetch(coming * width + column);
      const Vec<T> message = kMasked ? lanes.read(rows.values + at) : Vec<T>{};
      lanes.write(out + at, received.by(message, key * width + column, lanes));
    });
  }
}

// In sorted order, so that only the gathered rows come from memory.
template <class T, bool kMasked>
void dots_run(const Received<T, kMasked> received, const Messages m, const Segments s, Acc<T>* out,
              int64_t begin, int64_t end) {
  const Rows<T> rows(m);
  const int64_t width = m.width, head_width = width / m.heads;
  const int64_t ahead = rows_ahead(std::max<int64_t>(width, 1) * sizeof(T));
  const auto entry_at = [&](int64_t i) -> int64_t { return s.order[std::min(i, end - 1)]; };
  for (int64_t i = begin; i < end; ++i) {
    const int64_t entry = s.order[i], key = s.ranked[i];
    if (key == s.size) {
      std::fill_n(out + entry * m.heads, m.heads, 0);
      continue;
    }
    prefetch(m.gather + entry_at(i + 2 * ahead));
    prefetch(out + entry_at(i + ahead) * m.heads);
    const T* row = rows.values + m.gather[entry] * width;
    const T* coming = rows.values + m.gather[entry_at(i + ahead)] * width;
    for (int64_t head = 0; head < m.heads; ++head) {
      const Acc<T> weight = kMasked ? rows.weight(entry, head) : 1;
      Vec<T> dot{};
      const auto add = [&]<int>(int64_t column, auto lanes) {
        prefetch(coming + column);
        const Vec<T> value = lanes.read(row + column);
        dot += value * received.by(rows.rounded(weight * value), key * width + column, lanes);
      };
      for_each_block<T, 1>(head * head_width, (head + 1) * head_width, add);
      out[entry * m.heads + head] = sum_lanes(dot);
    }
  }
}

// Entries that are in no segment get zeros.
template <class T>
void clear_dropped(const Segments& s, int64_t width, T* out) {
  for (int64_t i = s.offsets[s.size]; i < s.count; ++i) {
    std::fill_n(out + s.order[i] * width, width, T{});
  }
}

}  // namespace

void spread(const Messages& m, const Segments& s, const Shares& shares, void* out, Team team) {
  if (!m.width) return;
  with_dtype(m.dtype, [&]<class T>(T) {
    for_each_run<T>(m, s.count, shares, team, [&](auto received, int64_t begin, int64_t end) {
      spread_run(received, Rows<T>(m), s, static_cast<T*>(out), begin, end);
    });
  });
}

void dots(const Messages& m, const Segments& s, const Shares& shares, void* out, Team team) {
  with_dtype(m.dtype, [&]<class T>(T) {
    for_each_run<T>(m, s.count, shares, team, [&](auto received, int64_t begin, int64_t end) {
      dots_run(received, m, s, static_cast<Acc<T>*>(out), begin, end);
    });
  });
}

void softmax(const Messages& m, const Segments& s, void* out, Team team) {
  with_dtype(m.dtype, [&]<class T>(T) {
    walk<T>(Softmax<T>{static_cast<const T*>(m.values), static_cast<T*>(out)}, m, s, team);
    clear_dropped(s, m.width, static_cast<T*>(out));
  });
}

void softmax_backward(const Messages& m, const Segments& s, const void* grad, void* out,
                      Team team) {
  with_dtype(m.dtype, [&]<class T>(T) {
    const SoftmaxBackward<T> fold{static_cast<const T*>(m.values), static_cast<const T*>(grad),
                                  static_cast<T*>(out)};
    walk<T>(fold, m, s, team);
    clear_dropped(s, m.width, static_cast<T*>(out));
  });
}

}  // namespace lanewise::segment::LANEWISE_ISA
