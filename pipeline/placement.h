// Which GPU, or the CPU, gets which part of a model, as the peers' options spell it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "backends/cuda/placement.h"
#include "ggml/model_data.h"
#include "pipeline/monitor.h"
#include "pipeline/options.h"

namespace tileq {

struct PlacementOptions {
  std::string tensor_split = "0";  // All zeros stand for one GPU.
  std::vector<std::string> tensor_overrides{};
  bool cpu_experts = false;
  int cpu_expert_layers = 0;
  bool no_streaming = false;

  bool operator==(const PlacementOptions&) const = default;
};

inline constexpr const char* kCpuExpertLayersHelp =
    "The same, for so many of the first layers (-ncmoe)";

// The first leaves out the two that `bench` takes lists of.
void list_tensor_overrides(OptionList& list, PlacementOptions& options);
void list_placement(OptionList& list, PlacementOptions& options);

// How many of so many layers each GPU gets, in order. Shares beyond the last GPU get a warning.
std::vector<int64_t> share_layers(const std::string& shares, int64_t layers, int gpus,
                                  Monitor& monitor);

// By name, the matrices that stay on the CPU. Streaming takes a second copy of one, so it is
// allowed only for as many as then leave a fifth of `memory_bytes` free. The layers before
// `first_layer` are not on a GPU at all.
std::map<std::string, cuda::Place> place_tensors(const PlacementOptions& options,
                                                 const ModelData& data, int64_t first_layer,
                                                 int64_t memory_bytes, Monitor& monitor);

}  // namespace tileq
