// The part of XLA's foreign function interface that the handlers use, as it lies in memory.
//
// XLA keeps this binary layout stable, but renames things in its headers. Declaring it here means
// that the build needs no jaxlib and that none can break it. A runtime that no longer has this
// layout refuses the version that we answer with, and `lanewise_kernels.jax` then uses plain lax.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lanewise::xla::abi {

// The minor versions with this layout, from JAX 0.8 to JAX 0.12. Raise the second after comparing
// with `jaxlib/include/xla/ffi/api/c_api.h` of a later release.
constexpr int kMajor = 0, kOldestMinor = 1, kNewestMinor = 5;

enum class Element : int {
  kBool = 1,
  kInt32 = 4,
  kInt64 = 5,
  kFloat16 = 10,
  kFloat32 = 11,
  kFloat64 = 12,
  kBFloat16 = 16,
};
enum class ErrorCode : int { kInvalidArgument = 3, kResourceExhausted = 8 };
constexpr int kMetadataExtension = 1, kScalarAttribute = 3;

struct Extension {
  size_t bytes;
  int kind;
  Extension* next;
};

// How every extensible structure starts.
struct Header {
  size_t bytes;
  Extension* extension;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t bytes;
  Version version;
  uint32_t traits;
};

struct MetadataQuery {
  Extension extension;
  Metadata* answer;
};

struct Error;

struct ErrorRequest {
  Header header;
  const char* message;
  ErrorCode code;
};

// More functions follow these.
struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*create_error)(ErrorRequest*);
};

struct Buffer {
  Header header;
  Element element;
  void* data;
  int64_t rank;
  const int64_t* sizes;
};

struct Buffers {
  Header header;
  int64_t count;
  const int* kinds;
  const Buffer* const* members;
};

struct Text {
  const char* data;
  size_t size;
};

struct Scalar {
  Element element;
  const void* value;
};

struct Attributes {
  Header header;
  int64_t count;
  const int* kinds;
  const Text* const* names;
  const void* const* values;
};

struct Frame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};

using Handler = Error*(Frame*);

}  // namespace lanewise::xla::abi
