// Between the loss's entry points and its kernels, which work on a block of rows.
#pragma once

#include "base/isa.h"
#include "loss/loss.h"

namespace lanewise {
namespace loss {

// Rows go through the kernels in blocks of up to this many, whose per-row values stay in L1.
constexpr int kBlockRows = 512;

struct Smoothing {
  // Wide e w / C per class, readable for a vector past its end; null without smoothing.
  const void* shares = nullptr;
  double total = 0;
};

struct ForwardJob {
  Problem problem;
  Smoothing smoothing;
  void* row_losses;
  void* statistics;
};

struct BackwardJob {
  Problem problem;
  Smoothing smoothing;
  const void* statistics;
  Upstream upstream;
  void* gradient;
  Strides gradient_strides;
};

}  // namespace loss

LANEWISE_DECLARE_PER_ISA(loss::Totals nll_forward(const loss::ForwardJob&, int64_t first, int rows))
LANEWISE_DECLARE_PER_ISA(loss::Totals cross_entropy_forward(const loss::ForwardJob&, int64_t first,
                                                            int rows))
LANEWISE_DECLARE_PER_ISA(loss::BadTarget loss_backward(const loss::BackwardJob&, int64_t first,
                                                       int rows))

}  // namespace lanewise
