// A STAND-IN for the HIP runtime, for tests only. Its one "gfx942" device is host memory: copies
// happen at once, kernels are counted and never run, and no time taken over it means anything.
//
// It follows HIP's rules for what a stream capture forbids, and keeps the tallies that
// hipStandInCount() returns. A graph remembers the allocations that its kernels were passed.
//
// It is HIP 6, which refuses a destroyed stream, unless HIP_STAND_IN_MAJOR=7 is set. HIP 7 follows
// the dangling pointer, for which this aborts.

#include "hip_stand_in.h"

extern "C" {

// "malloc", "free" and "sync", each also with "_in_capture" (while any stream was capturing);
// "launch", "replay", "wait", "allocated", "live_bytes", "free_under_graph" and "replay_of_freed".
long hipStandInCount(const char* name) {
  LOCKED;
  return device.counts[name];
}

hipError_t hipGetDeviceCount(int* count) { return give(count, 1); }
hipError_t hipGetDevice(int* id) { return give(id, 0); }
hipError_t hipSetDevice(int id) { return id == 0 ? hipSuccess : hipErrorInvalidDevice; }
hipError_t hipRuntimeGetVersion(int* version) {
  return give(version, major_version() * 10'000'000 + HIP_VERSION % 10'000'000);
}
hipError_t hipGetLastError() { return hipSuccess; }
hipError_t hipPeekAtLastError() { return hipSuccess; }
const char* hipGetErrorString(hipError_t) { return "an error in the HIP stand-in"; }
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  return give(value, attribute == hipDeviceAttributeWarpSize ? 64 : 1);
}
hipError_t hipDeviceGetName(char* name, int size, hipDevice_t) {
  std::snprintf(name, size, "%s", kName);
  return hipSuccess;
}
hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* properties, int) {
  *properties = {};
  std::strcpy(properties->name, kName);
  std::strcpy(properties->gcnArchName, "gfx942:sramecc+:xnack-");
  properties->totalGlobalMem = size_t{192} << 30;
  properties->warpSize = 64;
  properties->multiProcessorCount = 304;
  return hipSuccess;
}

hipError_t hipMalloc(void** out, size_t size) {
  hipError_t status = blocking("malloc", unless_relaxed);
  return status ? status : allocate(out, size);
}
hipError_t hipFree(void* memory) {
  LOCKED;
  hipError_t status = blocking("free", unless_relaxed);
  device.counts["sync"] += memory && !status;  // It waits for every stream.
  return status ? status : release(memory);
}
hipError_t hipHostMalloc(void** out, size_t size, unsigned) { return hipMalloc(out, size); }
hipError_t hipHostFree(void* memory) { return hipFree(memory); }
hipError_t hipMallocAsync(void** out, size_t size, hipStream_t stream) {
  VALID(stream);
  return allocate(out, size);
}
hipError_t hipFreeAsync(void* memory, hipStream_t stream) {
  VALID(stream);
  LOCKED;
  return device.captures.count(stream) ? hipSuccess : release(memory);  // The graph owns it.
}
hipError_t hipDeviceGetDefaultMemPool(hipMemPool_t* pool, int) { return give(pool, nullptr); }
hipError_t hipMemPoolTrimTo(hipMemPool_t, size_t) { return hipSuccess; }

hipError_t hipMemcpy(void* to, const void* from, size_t size, hipMemcpyKind) {
  hipError_t status = blocking("sync", every_capture);
  if (!status) std::memmove(to, from, size);
  return status;
}
hipError_t hipMemcpyWithStream(void* to, const void* from, size_t size, hipMemcpyKind kind,
                               hipStream_t) {
  return hipMemcpy(to, from, size, kind);
}
hipError_t hipMemcpyAsync(void* to, const void* from, size_t size, hipMemcpyKind,
                          hipStream_t stream) {
  return enqueue(stream, [=] { std::memmove(to, from, size); });
}
hipError_t hipMemsetAsync(void* to, int value, size_t size, hipStream_t stream) {
  return enqueue(stream, [=] { std::memset(to, value, size); });
}
hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void* data) {
  return enqueue(stream, [=] { function(data); });
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  LOCKED;
  *stream = reinterpret_cast<hipStream_t>(0x1000 * ++device.counts["stream"]);
  device.streams[*stream] = flags;
  return hipSuccess;
}
hipError_t hipStreamDestroy(hipStream_t stream) {
  LOCKED;
  if (!stream) return hipErrorInvalidHandle;
  VALID(stream);
  device.captures.erase(stream);
  return device.streams.erase(stream), hipSuccess;
}
// From HIP 7.1, where it still validates its stream.
hipError_t hipStreamGetId(hipStream_t stream, unsigned long long* id) {
  LOCKED;
  if (!device.streams.count(stream)) return hipErrorInvalidResourceHandle;
  return give(id, reinterpret_cast<unsigned long long>(stream));
}
hipError_t hipStreamQuery(hipStream_t stream) {
  VALID(stream);
  return invalidate(by_looking_at(stream));
}
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t, unsigned) {
  VALID(stream);
  LOCKED;
  return ++device.counts["wait"], hipSuccess;
}
hipError_t hipStreamSynchronize(hipStream_t stream) {
  VALID(stream);
  return blocking("sync", by_looking_at(stream));
}
hipError_t hipDeviceSynchronize() { return blocking("sync", every_capture); }

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) {
  return give(event, new ihipEvent_t);
}
hipError_t hipEventDestroy(hipEvent_t event) { return delete event, hipSuccess; }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  VALID(stream);
  event->stream = stream;
  return give(&event->recorded, std::chrono::steady_clock::now());
}
hipError_t hipEventSynchronize(hipEvent_t event) {
  return blocking("sync", by_looking_at(event->stream));
}
hipError_t hipEventElapsedTime(float* ms, hipEvent_t start, hipEvent_t stop) {
  std::chrono::duration<float, std::milli> elapsed = stop->recorded - start->recorded;
  return give(ms, elapsed.count());
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return hipSuccess;
}
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  LOCKED;
  VALID(stream);
  for (auto& [other, capture] : device.captures) {
    if (!stream && device.streams[other] == hipStreamDefault) return hipErrorStreamCaptureImplicit;
  }
  auto found = device.captures.find(stream);
  if (found == device.captures.end()) return give(status, hipStreamCaptureStatusNone);
  return give(status, found->second.invalidated ? hipStreamCaptureStatusInvalidated
                                                : hipStreamCaptureStatusActive);
}
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  LOCKED;
  VALID(stream);
  if (!stream) return hipErrorStreamCaptureUnsupported;
  return device.captures.emplace(stream, Capture{mode}).second ? hipSuccess : hipErrorIllegalState;
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  LOCKED;
  *graph = nullptr;
  VALID(stream);
  auto found = device.captures.find(stream);
  if (found == device.captures.end()) return hipErrorIllegalState;
  if (found->second.mode != hipStreamCaptureModeRelaxed && !is_this_threads(found->second)) {
    return hipErrorStreamCaptureWrongThread;
  }
  auto ended = device.captures.extract(found);
  if (ended.mapped().invalidated) return hipErrorStreamCaptureInvalidated;
  return give(graph, *device.graphs.insert(new ihipGraph(ended.mapped().graph)).first);
}
hipError_t hipGraphInstantiate(hipGraphExec_t* executable, hipGraph_t graph, hipGraphNode_t*, char*,
                               size_t) {
  LOCKED;
  device.graphs.insert(*executable = new hipGraphExec{*graph});
  return hipSuccess;
}
hipError_t hipGraphDestroy(hipGraph_t graph) {
  LOCKED;
  return device.graphs.erase(graph) ? delete graph, hipSuccess : hipErrorInvalidValue;
}
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
  LOCKED;
  return device.graphs.erase(executable) ? delete executable, hipSuccess : hipErrorInvalidValue;
}
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
  LOCKED;
  VALID(stream);
  if (!device.graphs.count(executable)) return hipErrorInvalidValue;
  ++device.counts["replay"];
  for (long id : executable->allocations) {
    if (device.freed.count(id)) return ++device.counts["replay_of_freed"], hipErrorIllegalAddress;
  }
  for (auto& work : executable->host_work) (void)enqueue(stream, work);
  return hipSuccess;
}

// What code built by hipcc calls to register and launch its kernels.
void** __hipRegisterFatBinary(const void*) { return nullptr; }
void __hipUnregisterFatBinary(void**) {}
void __hipRegisterFunction(void**, const void* kernel, char*, const char* name, unsigned, void*,
                           void*, void*, void*, int*) {
  LOCKED;
  device.kernel_names[kernel] = name;
}
void __hipRegisterVar(void**, void*, char*, char*, int, size_t, int, int) {}
hipError_t __hipPushCallConfiguration(dim3, dim3, size_t, hipStream_t stream) {
  return give(&configured_stream, stream);
}
hipError_t __hipPopCallConfiguration(dim3*, dim3*, size_t*, hipStream_t* stream) {
  return give(stream, configured_stream);
}
hipError_t hipLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                           hipStream_t stream) {
  LOCKED;
  VALID(stream);
  ++device.counts["launch"];
  auto capture = device.captures.find(stream);
  if (capture == device.captures.end()) return hipSuccess;
  if (capture->second.invalidated) return hipErrorStreamCaptureInvalidated;
  for (size_t index : pointer_parameters(device.kernel_names.at(kernel))) {
    char* address = *static_cast<char**>(arguments[index]);
    auto after = device.allocations.upper_bound(address);
    if (after == device.allocations.begin()) continue;
    auto& [start, allocation] = *--after;
    if (address < start + allocation.size) capture->second.graph.allocations.insert(allocation.id);
  }
  return hipSuccess;
}

}  // extern "C"
