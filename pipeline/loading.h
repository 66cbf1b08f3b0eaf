// From a path to a model that runs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "models/checkpoint/checkpoint.h"
#include "models/context.h"
#include "models/model_graph.h"
#include "pipeline/monitor.h"
#include "pipeline/options.h"
#include "pipeline/placement.h"
#include "pipeline/ranks.h"
#include "pipeline/topology.h"

namespace tileq {

struct RunOptions {
  std::string backend = "cpu";
  std::string precision = "fast";
  int threads = usual_threads();
  std::string numa = "none";
  int gpu_layers = -1;  // All.
  PlacementOptions placement{};
  std::string cache_type_k = "f16";
  std::string cache_type_v = "f16";
  bool no_repack = false;
  bool ignore_checksums = false;
  std::vector<std::string> overrides{};
  double max_memory = 0;  // As MemoryCap takes it.
  std::string work_dir{};
  Ranks* ranks = &Ranks::alone();
  // A new device of "cuda-emulated", which the libraries do not hold.
  std::shared_ptr<cuda::Device> (*open_emulator)() = nullptr;
};

inline constexpr const char* kModelHelp =
    "A GGUF file, a Hugging Face folder, or OWNER/NAME on the hub";
inline constexpr const char* kGpuLayersHelp =
    "How many of the last layers go to the GPU; -1 for all (-ngl)";

inline std::vector<std::string> cache_type_names() { return {"f16", "q8_0"}; }
inline constexpr const char* kKeyTypeHelp = "The type of the KV cache's keys (-ctk)";
inline constexpr const char* kValueTypeHelp = "The type of its values (-ctv)";

// Each job offers those of the fields that it uses.
void list_model(OptionList& list, std::string& path);
void list_threads(OptionList& list, RunOptions& run);
void list_micro_batch(OptionList& list, int64_t& tokens);
void list_precision(OptionList& list, RunOptions& run);
// The backend and the precision.
void list_device(OptionList& list, RunOptions& run);
void list_gpu_layers(OptionList& list, RunOptions& run);
void list_cache_types(OptionList& list, RunOptions& run);
void list_numa(OptionList& list, RunOptions& run);
void list_no_repack(OptionList& list, RunOptions& run);
void list_ignore_checksums(OptionList& list, bool& ignore);
// Overrides and checksums.
void list_opening(OptionList& list, RunOptions& run);
// All but the threads.
void list_loading(OptionList& list, RunOptions& run);

// Here and below, `path` may be a name on the hub.
ModelData open_and_warn(const std::string& path, Need need, Monitor& monitor);
// Refuses a tensor that does not match its checksum, or has holes, unless the options say not to.
void refuse_damage(const ModelData& data, const std::string& path, const RunOptions& run);
// With its tokenizer and the overridden keys, but without that check.
ModelData open_unchecked(const std::string& path, const RunOptions& run, Monitor& monitor);
ModelData open_to_run(const std::string& path, const RunOptions& run, Monitor& monitor);
// Refuses a model whose files have been written to, which puts any result from it in doubt.
void refuse_changes(const ModelData& data);

Limits with_cache_types(Limits limits, const RunOptions& run);
// For a part of a model, which has no layers to share among devices.
RunOptions on_one_device(RunOptions run);
cpu::Options cpu_options(const RunOptions& run);
// Null for the CPU. Without an ordinal it is the current GPU.
std::shared_ptr<cuda::Device> open_device(const RunOptions& run, int ordinal = -1);
// It keeps a reference to the monitor, as the backend of open_backend does.
cuda::Options cuda_options(const RunOptions& run, Monitor& monitor);
// These log what was chosen.
std::unique_ptr<Backend> open_backend(const RunOptions& run, const ModelData& data,
                                      Monitor& monitor);
// The cache types are those of `run`, whatever `limits` says.
Context load_model(const ModelData& data, const RunOptions& run, Limits limits, Monitor& monitor);
// The same from its graph, with the limits as they are.
Context load_model(const ModelData& data, const Graph& graph, const RunOptions& run,
                   const Limits& limits, Monitor& monitor);
void warn_of_long_context(const ModelData& data, int64_t context, Monitor& monitor);
void log_activity(const Context& model, Monitor& monitor);

}  // namespace tileq
