// How one scatter is cut into tasks.
#pragma once

#include "scatter/scatter.h"

namespace lanewise::scatter {

// A row number within the window. `Window::rows` itself marks an entry that is dropped.
using Key = uint32_t;

// The rows that one pass serves: all of them, unless there are too many for a Key.
struct Window {
  int64_t first_row, rows;
};

// Columns that a sorted task sums at once, in a buffer that stays in the L1 cache.
constexpr int64_t kColumnBlock = 2048;

// Values in the widest vector.
constexpr int64_t kMostLanes = 16;

struct Plan {
  Strategy strategy;
  // Private copies, row owners or sorted tiles for each outer slice. The order of the additions
  // depends on this and the strategy alone.
  int64_t parts;
  Team team;
};

// Whether the index is one or two dense arrays of one type, and no row is skipped.
bool needs_no_keys(const Problem& problem);

Plan make_plan(const Problem& problem, int64_t rows, const Options& options);

LANEWISE_DECLARE_PER_ISA(void run(const Problem&, Window, const Plan&))

}  // namespace lanewise::scatter
