#include "pipeline/loading.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/buffer.h"
#include "ggml/checksums.h"
#include "ggml/split_backend.h"
#include "models/architecture.h"
#include "models/checkpoint/holes.h"
#include "pipeline/hub.h"
#include "pipeline/os/os.h"
#include "pipeline/quantize/overrides.h"

namespace tileq {
namespace {

constexpr int kEmulatedGpus = 8;

std::unique_ptr<Backend> choose_backend(const RunOptions& run, const ModelData& data,
                                        Monitor& monitor) {
  const bool has_gpu = run.backend != "cpu";
  const int gpus =
      run.backend == "cuda" ? concerning("--backend cuda", cuda::count_gpus) : kEmulatedGpus;
  const int wanted = run.gpu_layers;
  if (!has_gpu && wanted > 0) monitor.warn("-ngl has no effect without --backend cuda");
  if (!has_gpu && run.placement != PlacementOptions())
    monitor.log("note: -ts, -ot and the like have no effect without --backend cuda");
  if (has_gpu && wanted != 0 && run.no_repack)
    monitor.warn("--no-repack has no effect on the matrices on the GPU");
  if (run.numa != "none" && threads_have_places())
    monitor.warn("--numa has no effect while OMP_PROC_BIND or OMP_PLACES binds the threads");
  if (!has_gpu || wanted == 0) return cpu::make_backend(cpu_options(run));

  const int64_t layers = Hyperparameters::read(data.metadata).layers;
  int64_t first = wanted < 0 ? 0 : std::max<int64_t>(0, layers - wanted);
  cuda::Options options = cuda_options(run, monitor);
  options.placement.place = [places = place_tensors(run.placement, data, first, memory_limit(),
                                                    monitor)](const Tensor& matrix) {
    return places.contains(matrix.name) ? places.at(matrix.name) : cuda::Place::kDevice;
  };
  const std::vector<int64_t> counts =
      share_layers(run.placement.tensor_split, layers - first, gpus, monitor);
  std::unique_ptr<Backend> backend = first > 0 ? cpu::make_backend(cpu_options(run)) : nullptr;
  for (int gpu = 0; gpu < std::ssize(counts); first += counts[gpu++]) {
    if (counts[gpu] == 0 && counts.size() > 1) continue;
    auto own = cuda::make_backend(open_device(run, counts.size() > 1 ? gpu : -1), options);
    backend = backend ? split_backend(std::move(backend), first, std::move(own)) : std::move(own);
  }
  return backend;
}

// The peers need the word "numactl" to keep to the CPUs that it gave them. We always do.
std::shared_ptr<const cpu::NumaNodes> numa_nodes(const std::string& policy) {
  if (policy == "none" || threads_have_places()) return nullptr;
  return policy == "isolate" ? Topology::own().current_node() : Topology::own().all_nodes();
}

CacheType cache_type_named(const std::string& name) {
  return name == cache_type_name(CacheType::kQ8_0) ? CacheType::kQ8_0 : CacheType::kF16;
}

}  // namespace

void list_model(OptionList& list, std::string& path) {
  list.add("-m,--model", &path, kModelHelp).required();
}

void list_threads(OptionList& list, RunOptions& run) {
  list.add("-t,--threads", &run.threads, "CPU threads")
      .reads("0", usual_threads())
      .reads("-1", usual_threads())
      .between(1, kMaxThreads);
}

void list_micro_batch(OptionList& list, int64_t& tokens) {
  list.add("--ubatch-size", &tokens, "Tokens computed at once (-ub)").at_least(1);
}

void list_precision(OptionList& list, RunOptions& run) {
  list.add("--precision", &run.precision, "int8 activations, or floats").one_of({"fast", "exact"});
}

void list_device(OptionList& list, RunOptions& run) {
  list.add("--backend", &run.backend, "Where to compute").one_of({"cpu", "cuda", "cuda-emulated"});
  list_precision(list, run);
}

void list_gpu_layers(OptionList& list, RunOptions& run) {
  list.add("--n-gpu-layers", &run.gpu_layers, kGpuLayersHelp)
      .reads("all", -1)
      .reads("auto", -1)
      .at_least(-1);
}

void list_cache_types(OptionList& list, RunOptions& run) {
  list.add("--cache-type-k", &run.cache_type_k, kKeyTypeHelp).one_of(cache_type_names());
  list.add("--cache-type-v", &run.cache_type_v, kValueTypeHelp).one_of(cache_type_names());
}

void list_numa(OptionList& list, RunOptions& run) {
  list.add("--numa", &run.numa,
           "Keep threads and their weights together on all NUMA nodes, or isolate them on one")
      .one_of({"none", "distribute", "isolate", "numactl"});
}

void list_no_repack(OptionList& list, RunOptions& run) {
  list.add("--no-repack", &run.no_repack,
           "Run from the mapped file: slow, but the model may be larger than memory (-nr)");
}

void list_ignore_checksums(OptionList& list, bool& ignore) {
  list.add("--ignore-checksums", &ignore,
           "Take a model as it is, though its tensors look damaged or changed");
}

void list_opening(OptionList& list, RunOptions& run) {
  list.add("--override-kv", &run.overrides, "KEY=int|float|bool|str:VALUE: set a key");
  list_ignore_checksums(list, run.ignore_checksums);
}

void list_loading(OptionList& list, RunOptions& run) {
  list_device(list, run);
  list_gpu_layers(list, run);
  list_placement(list, run.placement);
  list_cache_types(list, run);
  list_numa(list, run);
  list_no_repack(list, run);
  list_opening(list, run);
}

ModelData open_and_warn(const std::string& path, Need need, Monitor& monitor) {
  ModelData data = open_model(locate_model(path, monitor), need);
  for (const std::string& warning : data.warnings) monitor.warn(warning);
  return data;
}

void refuse_damage(const ModelData& data, const std::string& path, const RunOptions& run) {
  if (run.ignore_checksums) return;
  Verification result;
  concerning(path, [&] {
    if (data.metadata.find(kChecksumsKey) != nullptr) result = verify_checksums(data, run.threads);
    if (!result.problems.empty()) fail(result.problems[0], kChecksumAdvice);
    if (result.matched < std::ssize(data.tensors())) refuse_holes(data);
  });
}

ModelData open_unchecked(const std::string& path, const RunOptions& run, Monitor& monitor) {
  ModelData data = open_and_warn(path, Need::kTokenizer, monitor);
  for (const Override& each : parse_overrides(run.overrides)) each.apply(data.metadata);
  return data;
}

ModelData open_to_run(const std::string& path, const RunOptions& run, Monitor& monitor) {
  ModelData data = open_unchecked(path, run, monitor);
  refuse_damage(data, path, run);
  return data;
}

void refuse_changes(const ModelData& data) {
  std::set<const MappedFile*> checked;
  for (const Tensor& tensor : data.tensors()) {
    const MappedRows* rows = tensor.mapped();
    if (rows != nullptr && checked.insert(rows->file.get()).second) rows->file->check_unchanged();
  }
}

Limits with_cache_types(Limits limits, const RunOptions& run) {
  limits.keys = cache_type_named(run.cache_type_k);
  limits.values = cache_type_named(run.cache_type_v);
  return limits;
}

RunOptions on_one_device(RunOptions run) {
  if (run.gpu_layers != 0) run.gpu_layers = -1;
  run.placement = {};
  return run;
}

cpu::Options cpu_options(const RunOptions& run) {
  const auto numa = numa_nodes(run.numa);
  return {
      .threads = numa && run.numa == "isolate" ? std::min(run.threads, numa->cores()) : run.threads,
      .precision = run.precision == "exact" ? Precision::kExact : Precision::kFast,
      .repack = !run.no_repack,
      .numa = numa};
}

cuda::Options cuda_options(const RunOptions& run, Monitor& monitor) {
  return {.precision = cpu_options(run).precision,
          .placement = {.host = cpu_options(run)},
          .measures = true,
          .warn = [&monitor](const std::string& text) { monitor.warn(text); },
          .log = [&monitor](const std::string& text) { monitor.log(text); }};
}

std::shared_ptr<cuda::Device> open_device(const RunOptions& run, int ordinal) {
  if (run.backend == "cpu") return nullptr;
  if (run.backend == "cuda")
    return concerning("--backend cuda", [&] { return cuda::open_gpu({ordinal}); });
  if (run.open_emulator == nullptr)
    throw UsageError("--backend cuda-emulated: only the tileq command has the emulator");
  return run.open_emulator();
}

std::unique_ptr<Backend> open_backend(const RunOptions& run, const ModelData& data,
                                      Monitor& monitor) {
  auto backend = choose_backend(run, data, monitor);
  monitor.log("backend: " + backend->description());
  return backend;
}

Context load_model(const ModelData& data, const RunOptions& run, Limits limits, Monitor& monitor) {
  return load_model(data, build_model_graph(data, limits.context), run,
                    with_cache_types(limits, run), monitor);
}

Context load_model(const ModelData& data, const Graph& graph, const RunOptions& run,
                   const Limits& limits, Monitor& monitor) {
  const auto backend = open_backend(run, data, monitor);
  if (run.no_repack && std::ranges::none_of(data.tensors(), &Tensor::mapped))
    monitor.warn("--no-repack has no effect on a folder; convert it to GGUF first");
  os::trim_heap();  // Building a tokenizer leaves more behind than a small model can hide.
  const Stopwatch watch;
  Context model(graph, *backend, limits);
  const Program::Memory memory = model.memory();
  monitor.log(fmt::format("model: {}, loaded in {:.2f} s: weights {}, KV cache {}, buffers {}",
                          data.metadata.text("general.architecture"), watch.seconds(),
                          size_text(memory.weights), size_text(memory.cache),
                          size_text(memory.buffers)));
  warn_of_long_context(data, limits.context, monitor);
  return model;
}

void warn_of_long_context(const ModelData& data, int64_t context, Monitor& monitor) {
  if (const int64_t trained = Hyperparameters::read(data.metadata).context; context > trained)
    monitor.warn(concat("the context is ", context, ", but the model was trained for ", trained));
}

void log_activity(const Context& model, Monitor& monitor) {
  if (const std::string activity = model.activity(); !activity.empty())
    monitor.log("gpu: " + activity);
}

}  // namespace tileq
