// What library.py calls. None of it is part of HIP.
#include <algorithm>
#include <cstdlib>
#include <utility>

#include "machine/launch.h"
#include "machine/memory.h"

using namespace cdna;

namespace {

// Read as the library loads, since XLA may load it before any of our Python runs.
[[maybe_unused]] const bool configured = [] {
  if (const char* name = getenv("LANEWISE_SIMULATED_TARGET")) target = name;
  if (const char* flag = getenv("LANEWISE_SIMULATOR_EXECUTES")) settings.execute = atoi(flag);
  return true;
}();

}  // namespace

extern "C" {

Settings* simulator_settings() { return &settings; }
Counts* simulator_counts() { return &counts; }

// The next launch may touch these bytes.
void simulator_lend(u64 start, u64 size) { lent[start] = std::max(lent[start], size); }

const char* simulator_take_first_race() {
  static string taken;
  taken = std::exchange(first_race, "");
  return taken.c_str();
}

}  // extern "C"
