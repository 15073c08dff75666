// Running a kernel: one workgroup after another, each with its waves taking turns.
#pragma once

#include "machine/code_object.h"

namespace cdna {

using Extent = std::array<u32, 3>;

// `parameters` points at the value of each argument that is not hidden. Throws on any fault.
void launch(const Kernel& kernel, Extent grid, Extent block, u32 dynamic_lds, void** parameters);

// What the first race since this was last cleared was, and where.
inline string first_race;

}  // namespace cdna
