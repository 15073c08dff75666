#pragma once

#include <utility>
#include <vector>

namespace lanewise {

// The name and address of each XLA FFI handler.
using XlaHandlers = std::vector<std::pair<const char*, void*>>;
XlaHandlers xla_handlers();

}  // namespace lanewise
