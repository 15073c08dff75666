// The HIP stand-in's device: its memory, streams and captures, and HIP's rules about them.
#pragma once

#include <cxxabi.h>
#include <hip/hip_runtime_api.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

struct ihipGraph {
  std::set<long> allocations;
  std::vector<std::function<void()>> host_work;
};
struct hipGraphExec : ihipGraph {};
struct ihipEvent_t {
  std::chrono::steady_clock::time_point recorded;
  hipStream_t stream = nullptr;
};

namespace {

constexpr char kName[] = "HIP stand-in (host memory)";

struct Allocation {
  size_t size;
  long id;  // Addresses are reused; ids are not.
};
struct Capture {
  hipStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
  ihipGraph graph;
};
struct Device {
  std::recursive_mutex mutex;
  std::map<char*, Allocation> allocations;
  std::set<long> freed;
  std::map<hipStream_t, unsigned> streams{{nullptr, hipStreamDefault}};  // With their flags.
  std::map<hipStream_t, Capture> captures;
  std::set<ihipGraph*> graphs;
  std::map<const void*, const char*> kernel_names;
  std::map<std::string, long> counts;
};
// Never destroyed: libraries free memory from their own exit handlers.
Device& device = *new Device;
thread_local hipStreamCaptureMode thread_mode = hipStreamCaptureModeGlobal;
thread_local hipStream_t configured_stream;

#define LOCKED std::lock_guard<std::recursive_mutex> lock(device.mutex)

template <typename T, typename U>
hipError_t give(T* out, U value) {
  if (out) *out = value;
  return hipSuccess;
}

int major_version() {
  const char* major = std::getenv("HIP_STAND_IN_MAJOR");
  return major ? std::atoi(major) : HIP_VERSION_MAJOR;
}

bool is_destroyed(hipStream_t stream) {
  LOCKED;
  if (device.streams.count(stream)) return false;
  if (major_version() < 7) return true;
  std::fprintf(stderr, "HIP stand-in: HIP 7 would crash on the destroyed stream %p\n", stream);
  std::abort();
}
#define VALID(stream) \
  if (is_destroyed(stream)) return hipErrorContextIsDestroyed

// Which captures a call invalidates. Each rule is one of HIP's own checks.
using Rule = std::function<bool(hipStream_t, const Capture&)>;

bool every_capture(hipStream_t, const Capture&) { return true; }

bool is_this_threads(const Capture& capture) {
  return capture.thread == std::this_thread::get_id() &&
         capture.mode != hipStreamCaptureModeRelaxed;
}

bool unless_relaxed(hipStream_t, const Capture& capture) {
  bool both_global = capture.mode == hipStreamCaptureModeGlobal && thread_mode == capture.mode;
  return both_global || (is_this_threads(capture) && thread_mode != hipStreamCaptureModeRelaxed);
}

Rule by_looking_at(hipStream_t asked) {
  return [asked](hipStream_t stream, const Capture& capture) {
    if (!asked || device.captures.count(asked)) return stream == asked;
    return thread_mode != hipStreamCaptureModeRelaxed &&
           (capture.mode == hipStreamCaptureModeGlobal || is_this_threads(capture));
  };
}

hipError_t invalidate(const Rule& breaks) {
  LOCKED;
  hipError_t status = hipSuccess;
  for (auto& [stream, capture] : device.captures) {
    if (breaks(stream, capture)) {
      capture.invalidated = true;
      status = hipErrorStreamCaptureUnsupported;
    }
  }
  return status;
}

// Counts a blocking call, and refuses it if it breaks a capture.
hipError_t blocking(const std::string& kind, const Rule& breaks) {
  LOCKED;
  ++device.counts[kind];
  if (!device.captures.empty()) ++device.counts[kind + "_in_capture"];
  return invalidate(breaks);
}

hipError_t allocate(void** out, size_t size) {
  if (size == 0) return give(out, nullptr);
  if (size > size_t{192} << 30) return hipErrorOutOfMemory;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED) return hipErrorOutOfMemory;
  LOCKED;
  device.allocations[static_cast<char*>(memory)] = {size, ++device.counts["allocated"]};
  device.counts["live_bytes"] += size;
  return give(out, memory);
}

hipError_t release(void* memory) {
  if (!memory) return hipSuccess;
  LOCKED;
  auto found = device.allocations.find(static_cast<char*>(memory));
  if (found == device.allocations.end()) return hipErrorInvalidValue;
  auto [size, id] = found->second;
  for (ihipGraph* graph : device.graphs) {
    device.counts["free_under_graph"] += graph->allocations.count(id);
  }
  device.freed.insert(id);
  device.counts["live_bytes"] -= size;
  device.allocations.erase(found);
  munmap(memory, size);
  return hipSuccess;
}

hipError_t enqueue(hipStream_t stream, std::function<void()> work) {
  VALID(stream);
  {
    LOCKED;
    if (auto found = device.captures.find(stream); found != device.captures.end()) {
      found->second.graph.host_work.push_back(work);
      return hipSuccess;
    }
  }
  work();
  return hipSuccess;
}

// Which of a kernel's parameters are pointers. A launch does not say, but the C++ name does.
std::vector<size_t> pointer_parameters(const char* mangled) {
  char* text = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
  std::string name = text ? text : "";
  std::free(text);
  std::vector<size_t> pointers;
  size_t index = 0;
  int depth = 0;
  bool pointer = false;
  for (char c : name.substr(name.rfind('(') + 1)) {
    depth += (c == '<') - (c == '>');
    pointer |= depth == 0 && c == '*';
    if (depth == 0 && (c == ',' || c == ')')) {
      if (pointer) pointers.push_back(index);
      pointer = false;
      ++index;
    }
  }
  return pointers;
}

}  // namespace
