// A CPU kernel for `aten::zero_` that asks for huge pages and then runs torch's own. It never takes
// the GIL. Python looks torch's functions up, so that nothing here links libtorch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>

#include <array>
#include <bit>
#include <cstdint>

#include "base/memory.h"

namespace lanewise {
namespace {

using BoxedKernel = void (*)(uint64_t* stack, uint64_t inputs, uint64_t outputs);

// All but the last are of torch's stable C interface, where 0 means success and a tensor's handle
// is the address of an at::Tensor.
struct TorchSymbols {
  int32_t (*open_library)(const char* space, const char* key, const char* file, uint32_t line,
                          void** library);
  int32_t (*add_kernel)(void* library, const char* name, BoxedKernel kernel);
  int32_t (*close_library)(void* library);
  int32_t (*data)(void* tensor, void** data);
  int32_t (*elements)(void* tensor, int64_t* count);
  int32_t (*dtype)(void* tensor, int32_t* dtype);
  size_t (*item_bytes)(int32_t dtype);
  int32_t (*storage_bytes)(void* tensor, int64_t* bytes);
  void* (*zero)(void* tensor);
};
using Addresses = std::array<uintptr_t, sizeof(TorchSymbols) / sizeof(uintptr_t)>;

TorchSymbols torch;
int64_t large_bytes;
void* library = nullptr;

// The tensor stays on the stack as the result.
void zero_on_huge_pages(uint64_t* stack, uint64_t, uint64_t) {
  void* const tensor = reinterpret_cast<void*>(stack[0]);
  int64_t elements = 0, held = 0;
  int32_t dtype = 0;
  void* data = nullptr;
  if (!torch.elements(tensor, &elements) && !torch.dtype(tensor, &dtype)) {
    const int64_t bytes = elements * static_cast<int64_t>(torch.item_bytes(dtype));
    if (bytes >= large_bytes && !torch.storage_bytes(tensor, &held) && held == bytes &&
        !torch.data(tensor, &data)) {
      advise_huge_pages(data, bytes);
    }
  }
  torch.zero(tensor);
}

void unhook_zero() {
  if (library) torch.close_library(library);
  library = nullptr;
}

void hook_zero(const Addresses& addresses, int64_t from_bytes) {
  if (library) return;
  torch = std::bit_cast<TorchSymbols>(addresses);
  large_bytes = from_bytes;
  if (torch.open_library("aten", "CPU", "lanewise_kernels", 0, &library)) return;
  if (torch.add_kernel(library, "zero_", zero_on_huge_pages)) unhook_zero();
}

}  // namespace

void bind_huge_zeros(nanobind::module_& module) {
  module.def("hook_zero", &hook_zero);
  module.def("unhook_zero", &unhook_zero);
}

}  // namespace lanewise
