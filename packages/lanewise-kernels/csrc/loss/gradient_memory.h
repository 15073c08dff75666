// Memory for large gradients, and for the copies that they are computed from.
#pragma once

#include <cstddef>
#include <memory>

namespace lanewise::loss {

// Faulting in a fresh gradient costs more than computing it, even on huge pages, and a training
// loop frees one just before it asks for the next. So the last one freed stays mapped as a spare,
// marked so that the kernel takes its pages back whenever it runs short.
class GradientMemory {
 public:
  explicit GradientMemory(size_t bytes);  // Uninitialised.
  ~GradientMemory();
  void* data() const;

  static void release_spare();

  struct Mapping;

 private:
  std::unique_ptr<Mapping> mapping_;
};

}  // namespace lanewise::loss
