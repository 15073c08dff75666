// The rest of HIP that XLA's ROCm plugin calls. Every stream is synchronous, and there are no
// graphs.
#include <algorithm>
#include <cstring>

#include "hip/guard.h"
#include "machine/code_object.h"
#include "machine/memory.h"

using namespace cdna;

namespace {

// Kernels that were compiled into the plugin register themselves as it loads.
struct Bundle {
  const void* file;
  Module* module = nullptr;
};
struct Registered {
  Bundle* bundle;
  string name;
};
std::map<const void*, Registered> registered;

// What `kernel<<<...>>>` leaves for the launch that follows it.
thread_local struct {
  dim3 grid, block;
  size_t lds_bytes;
  hipStream_t stream;
} pushed;

// Bounds are checked to HIP's granule, because XLA's own scatter reads past its indices.
constexpr size_t kGranule = 256, kPage = 4096;
size_t round_up(size_t size, size_t to) { return (size + to - 1) / to * to; }

hipDeviceProp_t properties() {
  hipDeviceProp_t device;
  (void)hipGetDeviceProperties(&device, 0);
  return device;
}

}  // namespace

extern "C" {

void* __hipRegisterFatBinary(const void* const* wrapper) { return new Bundle{wrapper[1]}; }
void __hipRegisterFunction(Bundle* bundle, const void* host, char*, const char* name) {
  registered[host] = {bundle, name};
}
void __hipRegisterVar() {}
void __hipUnregisterFatBinary() {}

hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t lds_bytes, hipStream_t stream) {
  pushed = {grid, block, lds_bytes, stream};
  return hipSuccess;
}
hipError_t __hipPopCallConfiguration(dim3* grid, dim3* block, size_t* lds_bytes,
                                     hipStream_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *lds_bytes = pushed.lds_bytes;
  return give(stream, pushed.stream);
}

hipError_t hipGetFuncBySymbol(hipFunction_t* function, const void* host) {
  return guarded([&] {
    auto& [bundle, name] = registered.at(host);
    if (!bundle->module) bundle->module = load_module(bundle->file);
    *function = (hipFunction_t)&bundle->module->kernels.at(name);
  });
}

hipError_t hipLaunchKernel(const void* host, dim3 grid, dim3 block, void** parameters,
                           size_t lds_bytes, hipStream_t stream) {
  hipFunction_t function;
  // Its callers ignore the result and ask hipGetLastError, which keeps nothing here.
  if (hipGetFuncBySymbol(&function, host) ||
      hipModuleLaunchKernel(function, grid.x, grid.y, grid.z, block.x, block.y, block.z, lds_bytes,
                            stream, parameters, nullptr)) {
    abort();
  }
  return hipSuccess;
}

hipError_t hipModuleGetGlobal(hipDeviceptr_t* pointer, size_t* size, hipModule_t module,
                              const char* name) {
  std::lock_guard lock(one_at_a_time);
  auto& symbols = ((Module*)module)->symbols;
  if (!symbols.contains(name)) return hipErrorNotFound;
  std::span<u8> symbol = symbols[name];
  allocations[u64(symbol.data())] = round_up(symbol.size(), kGranule);
  (void)give(size, symbol.size());
  return give(pointer, symbol.data());
}

hipError_t hipMalloc(void** pointer, size_t size) {
  return guarded([&] {
    size = round_up(size, kGranule);
    *pointer = memset(aligned_alloc(kGranule, size), 0xcd, size);
    allocations[u64(*pointer)] = size;
  });
}
hipError_t hipFree(void* pointer) {
  return guarded([&] {
    allocations.erase(u64(pointer));
    free(pointer);
  });
}
hipError_t hipHostMalloc(void** pointer, size_t size, unsigned) {
  return give(pointer, aligned_alloc(kPage, round_up(size, kPage)));
}
hipError_t hipHostFree(void* pointer) {
  return guarded([&] { free(pointer); });
}
hipError_t hipDeviceTotalMem(size_t* total, hipDevice_t) {
  return give(total, properties().totalGlobalMem);
}
hipError_t hipMemGetInfo(size_t* available, size_t* total) {
  (void)hipDeviceTotalMem(available, 0);
  return hipDeviceTotalMem(total, 0);
}
hipError_t hipMemGetAddressRange(hipDeviceptr_t* base, size_t* size, hipDeviceptr_t pointer) {
  std::lock_guard lock(one_at_a_time);
  auto after = allocations.upper_bound(u64(pointer));
  if (after == allocations.begin()) return hipErrorNotFound;
  (void)give(base, std::prev(after)->first);
  return give(size, std::prev(after)->second);
}

// A GPU fills and copies with kernels of its own, so these count as traffic.
hipError_t hipMemsetAsync(void* to, int value, size_t size, hipStream_t) {
  return guarded([&] {
    memset(to, value, size);
    counts.bytes_stored += size;
  });
}
hipError_t hipMemsetD32Async(hipDeviceptr_t to, int value, size_t count, hipStream_t) {
  return guarded([&] {
    std::fill_n((int*)to, count, value);
    counts.bytes_stored += count * sizeof value;
  });
}
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t size, hipStream_t) {
  return guarded([&] {
    memmove(to, from, size);
    counts.bytes_loaded += size;
    counts.bytes_stored += size;
  });
}

hipError_t hipLaunchHostFunc(hipStream_t, hipHostFn_t function, void* data) {
  function(data);
  return hipSuccess;
}
hipError_t hipGetDeviceCount(int* count) { return give(count, 1); }
hipError_t hipGetDevice(int* device) { return give(device, 0); }
hipError_t hipDeviceGet(hipDevice_t* device, int) { return give(device, 0); }
hipError_t hipRuntimeGetVersion(int* version) { return hipDriverGetVersion(version); }
hipError_t hipDeviceGetName(char* name, int size, hipDevice_t) {
  return guarded([&] { snprintf(name, size, "%s", properties().name); });
}
hipError_t hipDeviceGetPCIBusId(char* name, int size, int) {
  return guarded([&] { snprintf(name, size, "0000:00:00.0"); });
}
hipError_t hipDeviceGetStreamPriorityRange(int* least, int* most) {
  (void)give(least, 0);
  return give(most, 0);
}
hipError_t hipDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }
hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) {
  return give(stream, new char);
}
hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned, int) {
  return give(stream, new char);
}
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) { return give(event, &last_error); }
hipError_t hipEventElapsedTime(float*, hipEvent_t, hipEvent_t) {
  return guarded([] { fail("the simulator has no time to report"); });
}
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, hipFunction_t, int,
                                                              size_t) {
  return give(blocks, 4);
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int) {
  const hipDeviceProp_t device = properties();
  switch (which) {
    case hipDeviceAttributeWarpSize: return give(value, device.warpSize);
    case hipDeviceAttributeMultiprocessorCount: return give(value, device.multiProcessorCount);
    case hipDeviceAttributeMaxSharedMemoryPerBlock:
    case hipDeviceAttributeSharedMemPerBlockOptin:
    case hipDeviceAttributeMaxSharedMemoryPerMultiprocessor:
      return give(value, device.sharedMemPerBlock);
    case hipDeviceAttributeMaxThreadsPerMultiProcessor:
      return give(value, device.maxThreadsPerMultiProcessor);
    case hipDeviceAttributeMaxThreadsPerBlock: return give(value, device.maxThreadsPerBlock);
    case hipDeviceAttributeMaxRegistersPerBlock:
    case hipDeviceAttributeMaxRegistersPerMultiprocessor: return give(value, device.regsPerBlock);
    case hipDeviceAttributeMaxGridDimX: return give(value, device.maxGridSize[0]);
    case hipDeviceAttributeMaxGridDimY:
    case hipDeviceAttributeMaxGridDimZ: return give(value, device.maxGridSize[1]);
    case hipDeviceAttributeEccEnabled: return give(value, 1);
    default:
      return guarded([&] { fail("unimplemented device attribute " + std::to_string(which)); });
  }
}

// The assembler's name lets one definition stand for calls whose further arguments do not matter.
#define COPIES(name)                                                       \
  int copy_##name(void* to, const void* from, size_t size) __asm__(#name); \
  int copy_##name(void* to, const void* from, size_t size) {               \
    memmove(to, from, size);                                               \
    return hipSuccess;                                                     \
  }
#define SUCCEEDS(name)                 \
  int succeed_##name() __asm__(#name); \
  int succeed_##name() { return hipSuccess; }

COPIES(hipMemcpyAsync)
COPIES(hipMemcpyDtoH)
COPIES(hipMemcpyDtoHAsync)
COPIES(hipMemcpyHtoD)
COPIES(hipMemcpyHtoDAsync)
COPIES(hipMemcpyWithStream)

SUCCEEDS(hipInit)
SUCCEEDS(hipSetDevice)
SUCCEEDS(hipDeviceSynchronize)
SUCCEEDS(hipEventDestroy)
SUCCEEDS(hipEventQuery)
SUCCEEDS(hipEventRecord)
SUCCEEDS(hipEventSynchronize)
SUCCEEDS(hipStreamDestroy)
SUCCEEDS(hipStreamQuery)
SUCCEEDS(hipStreamSynchronize)
SUCCEEDS(hipStreamWaitEvent)
SUCCEEDS(hipHostRegister)
SUCCEEDS(hipHostUnregister)
SUCCEEDS(hipFuncSetAttribute)
SUCCEEDS(hipGetStreamDeviceId)

}  // extern "C"
