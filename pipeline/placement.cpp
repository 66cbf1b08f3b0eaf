#include "pipeline/placement.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <regex>

#include "base/letters.h"
#include "models/tensor_layer.h"
#include "pipeline/name_pattern.h"

namespace tileq {
namespace {

constexpr const char* kExpertsPattern = R"(\.ffn_(up|down|gate|gate_up)_exps\.weight)";

struct TensorOverride {
  NamePattern pattern;
  std::string text;
  bool is_for_cpu;
};

std::vector<std::string> parts_of(const std::string& text, const char* separator) {
  const std::regex pattern(separator);
  std::vector<std::string> parts(std::sregex_token_iterator(text.begin(), text.end(), pattern, -1),
                                 {});
  std::erase(parts, "");
  return parts;
}

std::vector<TensorOverride> tensor_overrides(const PlacementOptions& options, bool has_one_device,
                                             Monitor& monitor) {
  std::vector<TensorOverride> overrides;
  for (const std::string& list : options.tensor_overrides) {
    // A comma between braces belongs to its pattern.
    for (const std::string& text : parts_of(list, R"([,;](?!\d{0,9}\}))")) {
      concerning("-ot " + text, [&] {
        const size_t equals = text.rfind('=');
        if (equals == std::string::npos) fail("it must be PATTERN=CPU or PATTERN=CUDA0");
        const std::string buffer = to_lower(text.substr(equals + 1));
        const bool is_for_cpu = buffer.starts_with("cpu") || buffer == "cuda_host";
        if (!is_for_cpu && (buffer != "cuda0" || !has_one_device))
          monitor.warn("-ot " + text +
                       ": these tensors stay with their layer, which -ngl and -ts place");
        overrides.push_back({NamePattern(text.substr(0, equals)), text, is_for_cpu});
      });
    }
  }
  return overrides;
}

}  // namespace

void list_tensor_overrides(OptionList& list, PlacementOptions& options) {
  list.add("--override-tensor", &options.tensor_overrides,
           "REGEX=CPU,...: matrices to keep off the GPU; the first that is found holds (-ot)");
  list.add("--no-op-offload", &options.no_streaming,
           "Never send those through the GPU for a long prompt");
  list.add("--cpu-moe", &options.cpu_experts, "Keep all routed experts off the GPU (-cmoe)");
}

void list_placement(OptionList& list, PlacementOptions& options) {
  list_tensor_overrides(list, options);
  list.add("--n-cpu-moe", &options.cpu_expert_layers, kCpuExpertLayersHelp).at_least(-1);
  list.add("--tensor-split", &options.tensor_split,
           "Each GPU's share of the layers, such as 3,1 (-ts)");
}

std::vector<int64_t> share_layers(const std::string& shares, int64_t layers, int gpus,
                                  Monitor& monitor) {
  std::vector<double> ends;
  for (const std::string& text : parts_of(shares, "[,;/]")) {
    char* end = nullptr;
    const double share = std::strtod(text.c_str(), &end);
    if (*end != 0 || !(share >= 0 && share <= 1e30))
      throw UsageError(concat("-ts ", shares, ": '", text, "' is not a share, such as 3 or 0.25"));
    if (std::ssize(ends) < gpus) {
      ends.push_back(share + (ends.empty() ? 0 : ends.back()));
    } else if (share > 0) {
      monitor.warn(
          concat("-ts ", shares, ": there is no GPU ", gpus, ", so later shares are ignored"));
      break;
    }
  }
  if (ends.empty() || ends.back() == 0) return {layers};
  std::vector<int64_t> counts;
  for (const double end : ends)
    counts.push_back(std::llround(static_cast<double>(layers) * end / ends.back()));
  std::adjacent_difference(counts.begin(), counts.end(), counts.begin());
  return counts;
}

std::map<std::string, cuda::Place> place_tensors(const PlacementOptions& options,
                                                 const ModelData& data, int64_t first_layer,
                                                 int64_t memory_bytes, Monitor& monitor) {
  const std::vector<TensorOverride> overrides = as_usage([&] {
    return tensor_overrides(options, first_layer == 0 && options.tensor_split == "0", monitor);
  });
  const NamePattern experts(kExpertsPattern);
  const auto is_for_cpu = [&](const Tensor& tensor) {
    for (const TensorOverride& each : overrides) {
      if (concerning("-ot " + each.text, [&] { return each.pattern.matches(tensor.name); }))
        return each.is_for_cpu;
    }
    return (options.cpu_experts || tensor_layer(tensor.name) < options.cpu_expert_layers) &&
           experts.matches(tensor.name);
  };
  std::vector<const Tensor*> kept;
  int64_t room = memory_bytes / 5 * 4;
  for (const Tensor& tensor : data.tensors()) {
    const int64_t layer = tensor_layer(tensor.name);
    const bool is_before = layer >= 0 && layer < first_layer;
    if (!is_before && (tensor.rows() == 1 || !is_for_cpu(tensor))) continue;
    room -= tensor.bytes();
    if (!is_before) kept.push_back(&tensor);
  }

  std::map<std::string, cuda::Place> places;
  int64_t bytes = 0;
  int64_t streamed_bytes = 0;
  for (const Tensor* tensor : kept) {
    bytes += tensor->bytes();
    const bool is_streamed = !options.no_streaming && bytes <= room;
    if (is_streamed) streamed_bytes = bytes;
    places[tensor->name] = is_streamed ? cuda::Place::kStreamed : cuda::Place::kHost;
  }
  if (!kept.empty()) {
    monitor.log(
        fmt::format("placement: {} tensors of {} stay on the CPU, and a long prompt may stream {}",
                    kept.size(), size_text(bytes), size_text(streamed_bytes)));
  } else if (!overrides.empty() || options.cpu_experts || options.cpu_expert_layers > 0) {
    monitor.warn("-ot, --cpu-moe and --n-cpu-moe keep none of the GPU's matrices on the CPU");
  }
  return places;
}

}  // namespace tileq
