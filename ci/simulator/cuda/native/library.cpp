// A stand-in for torch's CUDA back end: what registers it, and what Python calls. It is one
// translation unit, because reading torch's headers is most of the time that it takes to build.
#include <torch/library.h>

#include "hooks.h"
#include "operators.h"
#include "streams.h"
#include "triton.h"

namespace simulated_cuda {
namespace {

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(c10::kCUDA, device_allocator());

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  const std::set<std::string> own = {"empty.memory_format", "empty_strided", "record_stream",
                                     "set_"};
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", [](Tensor&, c10::Stream) {});
  library.impl("set_",
               [](Tensor& tensor) -> Tensor& { return tensor.set_(tensor.new_empty({0})); });
  for (const auto& [name, _] : kOperators)
    if (!own.contains(name))
      library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<call>());
}

[[maybe_unused]] const bool serves_triton = [] {
  cdna::replacements = {
      {"hipPointerGetAttribute", (void*)pointer_attribute},
      {"hipModuleGetFunction", (void*)get_function},
      {"hipModuleLaunchKernel", (void*)launch},
  };
  return true;
}();

int64_t adopt_generator(c10::GeneratorImpl* made_by_python) {
  const at::Generator generator(
      c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(made_by_python));
  default_generators[generator.device().index()] = generator;
  return 0;
}

int64_t command(const std::string& name, int64_t value) {
  Lock lock(mutex);
  if (name == "set_device") return std::exchange(current_device, checked(value));
  if (name == "is_capturing") return is_capturing(current_stream());
  if (name == "begin_capture") return begin_capture(current_stream());
  if (name == "end_capture") return end_capture(), 0;
  if (name == "replay") return replay(graphs.at(value)), 0;
  if (name == "forget_graph") return open_capture ? 0 : graphs.erase(value);
  if (name == "sync_debug_mode") return sync_debug_mode;
  if (name == "set_sync_debug_mode") return sync_debug_mode = value;
  if (name == "adopt_generator") return adopt_generator((c10::GeneratorImpl*)value);
  TORCH_CHECK(false, "unknown command ", name);
}

}  // namespace
}  // namespace simulated_cuda

namespace at {
using SimulatedHooks = simulated_cuda::Hooks;
C10_REGISTER_CREATOR(CUDAHooksRegistry, CUDAHooks,
                     RegistererCUDAHooksRegistry::DefaultCreator<SimulatedHooks>)
}  // namespace at

extern "C" {

// Returns an error's text, or null.
const char* simulated_cuda_command(const char* name, int64_t* value) {
  static thread_local std::string message;
  try {
    *value = simulated_cuda::command(name, *value);
    return nullptr;
  } catch (const c10::Error& error) {
    return (message = error.what_without_backtrace()).c_str();
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

// Every launch asks for these two, so they go without the cost of a command.
int simulated_cuda_device() { return simulated_cuda::current_device; }
int simulated_cuda_stream(int device) {
  return simulated_cuda::current_streams[device < 0 ? simulated_cuda::current_device : device];
}

// A line of "amount name" for each count.
const char* simulated_cuda_counts() {
  static thread_local std::string text;
  simulated_cuda::Lock lock(simulated_cuda::mutex);
  text.clear();
  for (const auto& [name, amount] : simulated_cuda::counts)
    text += c10::str(amount, " ", name, "\n");
  return text.c_str();
}

// The CPU build refuses `UntypedStorage.resize_` for a CUDA storage.
void simulated_cuda_resize(c10::StorageImpl* storage, size_t size) {
  const c10::DeviceGuard guard(storage->device());
  at::native::resize_bytes_cpu(storage, size);
}

// Only a GPU's build lets Python do this, after which even torch's own `set_` raises.
void simulated_cuda_refuse_pointers(c10::StorageImpl* storage, const char* message) {
  storage->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

}  // extern "C"
