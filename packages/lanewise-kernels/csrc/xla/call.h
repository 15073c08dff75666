// One call from XLA: its buffers and attributes, and the entry point that receives it.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/dtype.h"
#include "xla/abi.h"

namespace lanewise::xla {

// Dense and row-major.
class Buffer {
 public:
  explicit Buffer(const abi::Buffer& raw) : raw_(&raw) {}

  int64_t size(int64_t axis) const { return raw_->sizes[axis]; }
  // The product of the axes from `first` up to `last`, or to the end.
  int64_t extent(int64_t first = 0, int64_t last = INT64_MAX) const {
    return std::accumulate(raw_->sizes + first, raw_->sizes + std::min(last, raw_->rank),
                           int64_t{1}, std::multiplies{});
  }
  int64_t bytes() const {
    const abi::Element element = raw_->element;
    const bool half = element == abi::Element::kFloat16 || element == abi::Element::kBFloat16;
    return extent() * (half ? 2 : is_int64() || element == abi::Element::kFloat64 ? 8 : 4);
  }
  char* data() const { return extent() ? static_cast<char*>(raw_->data) : nullptr; }
  bool is_int64() const { return raw_->element == abi::Element::kInt64; }

  DType dtype() const {
    switch (raw_->element) {
      case abi::Element::kFloat16:
        return DType::kFloat16;
      case abi::Element::kBFloat16:
        return DType::kBFloat16;
      case abi::Element::kFloat32:
        return DType::kFloat32;
      case abi::Element::kFloat64:
        return DType::kFloat64;
      default:
        throw std::invalid_argument("unsupported dtype");
    }
  }

 private:
  const abi::Buffer* raw_;
};

class Call {
 public:
  explicit Call(const abi::Frame& frame) : frame_(frame) {}

  int64_t operands() const { return frame_.operands.count; }
  Buffer operand(int64_t position) const { return member(frame_.operands, position); }
  Buffer result(int64_t position) const { return member(frame_.results, position); }

  bool flag(std::string_view name) const { return scalar<bool>(name, abi::Element::kBool); }
  int64_t integer(std::string_view name) const {
    return scalar<int64_t>(name, abi::Element::kInt64);
  }
  double real(std::string_view name) const { return scalar<double>(name, abi::Element::kFloat64); }

 private:
  static Buffer member(const abi::Buffers& buffers, int64_t position) {
    if (position >= buffers.count) throw std::invalid_argument("too few buffers");
    return Buffer(*buffers.members[position]);
  }

  template <class T>
  T scalar(std::string_view name, abi::Element element) const {
    const abi::Attributes& all = frame_.attributes;
    for (int64_t i = 0; i < all.count; ++i) {
      if (name != std::string_view(all.names[i]->data, all.names[i]->size)) continue;
      const auto* found = static_cast<const abi::Scalar*>(all.values[i]);
      if (all.kinds[i] != abi::kScalarAttribute || found->element != element) break;
      return *static_cast<const T*>(found->value);
    }
    throw std::invalid_argument("the attribute " + std::string(name) + " is missing or mistyped");
  }

  const abi::Frame& frame_;
};

// XLA refuses a handler that is newer than itself, so the answer is the older of the two versions.
inline void answer_version(const abi::Api* api, abi::Metadata& answer) {
  const int runtime = api ? api->version.minor : abi::kOldestMinor;  // JAX 0.8 passes no API.
  answer.version = {
      {sizeof(abi::Version), nullptr}, abi::kMajor, std::min(abi::kNewestMinor, runtime)};
  answer.traits = 0;
}

// What XLA calls. No exception may unwind into it.
template <void (*kFunction)(const Call&)>
abi::Error* handler(abi::Frame* frame) {
  abi::Extension* extension = frame->header.extension;
  if (extension && extension->kind == abi::kMetadataExtension) {
    answer_version(frame->api, *reinterpret_cast<abi::MetadataQuery*>(extension)->answer);
    return nullptr;
  }
  const auto fail = [&](abi::ErrorCode code, const char* message) {
    abi::ErrorRequest request{{sizeof request, nullptr}, message, code};
    return frame->api->create_error(&request);
  };
  try {
    kFunction(Call(*frame));
    return nullptr;
  } catch (const std::bad_alloc&) {
    return fail(abi::ErrorCode::kResourceExhausted, "lanewise: out of memory");
  } catch (const std::exception& error) {
    const std::string message = std::string("lanewise: ") + error.what();
    return fail(abi::ErrorCode::kInvalidArgument, message.c_str());
  }
}

}  // namespace lanewise::xla
