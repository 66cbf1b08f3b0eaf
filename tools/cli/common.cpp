#include "tools/cli/common.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <regex>

#include <nlohmann/json.hpp>

#include "backends/cuda/backend.h"
#include "backends/cuda/emulator/emulator.h"
#include "ggml/checksums.h"
#include "ggml/split_backend.h"
#include "models/architecture.h"
#include "models/checkpoint/holes.h"
#include "models/text/text.h"

namespace tileq::cli {
namespace {

std::unique_ptr<Backend> choose_backend(const BackendArguments& arguments, int64_t layers) {
  const cpu::Options options = cpu_options(arguments);
  const auto device = open_device(arguments);
  const int wanted = arguments.gpu_layers;
  if (!device && wanted > 0) log("warning: -ngl has no effect without --backend cuda");
  if (device && wanted != 0 && arguments.no_repack) {
    log("warning: --no-repack has no effect on the layers on the GPU");
  }
  if (!device || wanted == 0) return cpu::make_backend(options);
  auto on_device = cuda::make_backend(device, {options.precision}, options.threads);
  if (wanted < 0 || wanted >= layers) return on_device;
  return split_backend(cpu::make_backend(options), layers - wanted, std::move(on_device));
}

}  // namespace

void log_line(std::string_view line) { std::fputs((printable(line) + "\n").c_str(), stderr); }

void print(std::string_view text) {
  MappedFile::check_all_unchanged();
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw SystemError(concat("cannot write the results: ", std::strerror(errno)));
  }
}

void print_results(const std::string& output, const Table& table,
                   const nlohmann::ordered_json& records) {
  if (output == "md") print(table.markdown());
  if (output == "csv") print(to_csv(records));
  if (output == "json") print(to_json(records));
  if (output == "jsonl") {
    for (const auto& record : records) print(to_json(record, -1));
  }
}

std::string first_and_more(const std::vector<std::string>& names) {
  return names.size() > 1 ? fmt::format("{} and {} more", names[0], names.size() - 1) : names[0];
}

std::string final_estimate(const Mean& loss) {
  const double value = std::exp(loss.value());
  return fmt::format("Final estimate: PPL = {:.4f} +/- {:.5f}\n", value,
                     value * loss.standard_error());
}

cpu::Options cpu_options(const BackendArguments& arguments) {
  return {.threads = arguments.threads,
          .precision = arguments.precision == "exact" ? Precision::kExact : Precision::kFast,
          .repack = !arguments.no_repack};
}

std::shared_ptr<cuda::Device> open_device(const BackendArguments& arguments) {
  if (arguments.backend == "cuda")
    return concerning("--backend cuda", [] { return cuda::open_gpu(); });
  return arguments.backend == "cuda-emulated" ? cuda::emulator::open() : nullptr;
}

ModelData open_and_warn(const std::string& path, Need need) {
  ModelData data = open_model(path, need);
  for (const std::string& warning : data.warnings) log("warning: {}", warning);
  return data;
}

void refuse_damage(const ModelData& data, const std::string& path,
                   const BackendArguments& arguments) {
  if (arguments.ignore_checksums) return;
  Verification result;
  concerning(path, [&] {
    if (data.metadata.find(kChecksumsKey) != nullptr)
      result = verify_checksums(data, arguments.threads);
    if (!result.problems.empty()) {
      fail(result.problems[0],
           ". If another program changed the tensors, as merging a LoRA does, use "
           "--ignore-checksums");
    }
    if (result.matched < std::ssize(data.tensors())) refuse_holes(data);
  });
}

std::vector<Override> parse_overrides(const BackendArguments& arguments) {
  std::vector<Override> overrides;
  // llama.cpp takes a comma list. A comma that no KEY=TYPE: follows belongs to a text.
  const std::regex comma(R"(,(?=[\w.-]{1,200}=(int|float|bool|str):))");
  for (const std::string& list : arguments.overrides) {
    for (std::sregex_token_iterator text(list.begin(), list.end(), comma, -1), end; text != end;
         ++text)
      overrides.push_back(as_usage([&] { return Override::parse(*text); }));
  }
  return overrides;
}

ModelData open_to_run(const std::string& path, const BackendArguments& arguments) {
  ModelData data = open_and_warn(path, Need::kTokenizer);
  for (const Override& each : parse_overrides(arguments)) each.apply(data.metadata);
  refuse_damage(data, path, arguments);
  return data;
}

std::unique_ptr<Backend> open_backend(const BackendArguments& arguments, const ModelData& data) {
  auto backend = choose_backend(arguments, Hyperparameters::read(data.metadata).layers);
  log("backend: {}", backend->description());
  return backend;
}

Context load_model(const ModelData& data, const BackendArguments& arguments, const Limits& limits,
                   const Watcher& watcher) {
  const Hyperparameters shape = Hyperparameters::read(data.metadata);
  const auto backend = open_backend(arguments, data);
  if (arguments.no_repack && std::ranges::none_of(data.tensors(), &Tensor::mapped)) {
    log("warning: --no-repack has no effect on a folder; convert it to GGUF first");
  }
  malloc_trim(0);  // Building a tokenizer leaves more behind than a small model can hide.
  const Stopwatch watch;
  Context model(build_model_graph(data, limits.context, watcher), *backend, limits);
  const Program::Memory memory = model.memory();
  log("model: {}, loaded in {:.2f} s: weights {}, KV cache {}, buffers {}",
      shape.architecture->name, watch.seconds(), size_text(memory.weights), size_text(memory.cache),
      size_text(memory.buffers));
  if (limits.context > shape.context) {
    log("warning: the context is {}, but the model was trained for {}", limits.context,
        shape.context);
  }
  return model;
}

void log_activity(const Context& model) {
  if (const std::string activity = model.activity(); !activity.empty()) log("gpu: {}", activity);
}

void log_experts(const Coverage& coverage) {
  for (const std::string& line : coverage_report(coverage)) log_line(line);
}

ProgressBar::ProgressBar(int64_t total) : total_(total), terminal_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (terminal_ && shown_percent_ > 0) std::fputc('\n', stderr);
}

void ProgressBar::show(int64_t done) {
  constexpr int kWidth = 40;
  const double fraction = static_cast<double>(done) / static_cast<double>(total_);
  const auto percent = static_cast<int>(100 * fraction);
  const int step = terminal_ ? 1 : 10;
  if (percent / step == shown_percent_ / step) return;
  shown_percent_ = percent;
  const double seconds = watch_.seconds();
  const std::string line = fmt::format("[{:<{}}] {:3}%  {:.0f} s, {:.0f} s to go",
                                       std::string(percent * kWidth / 100, '#'), kWidth, percent,
                                       seconds, seconds / fraction - seconds);
  std::fputs((terminal_ ? fmt::format("\r{:<76}", line) : line + "\n").c_str(), stderr);
}

}  // namespace tileq::cli
