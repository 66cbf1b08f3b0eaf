// What the kernels of a gated delta net are given, in the manner of arguments.h.
#pragma once

#include "backends/cuda/arguments.h"
#include "ggml/delta_heads.h"

namespace tileq::cuda {

struct ConvolutionArguments {
  const float* x;
  const float* weights;  // [tap][channel]
  float* state;          // [sequence][history][channel], oldest first.
  BatchView batch;
  float* out;
  int width;
  int history;  // The taps, less one.
};

// Four lanes hold a column of a head's matrix, and a block has this many columns.
inline constexpr int kDeltaColumnLanes = 4;
inline constexpr int kDeltaBlockColumns = 32;

struct DeltaRuleArguments {
  const float* x;
  const float* forgetting;
  const float* writing;
  const float* rates;
  const float* bias;
  float* state;
  BatchView batch;
  float* out;
  DeltaHeads heads;
};

}  // namespace tileq::cuda
