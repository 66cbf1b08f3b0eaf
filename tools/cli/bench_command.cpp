#include <algorithm>
#include <ctime>

#include <fmt/chrono.h>
#include <nlohmann/json.hpp>

#include "tools/checkpoint/checkpoint.h"
#include "tools/cli/common.h"
#include "tools/evaluate/model_bench.h"
#include "tools/models/architecture.h"
#include "tools/models/model_graph.h"
#include "tools/text/table.h"

namespace tileq::cli {
namespace {

using Record = nlohmann::ordered_json;

std::vector<SpeedTest> list_tests(const BenchArguments& arguments) {
  if (arguments.both.size() % 2 != 0) throw UsageError("-pg takes two numbers: PP,TG");
  std::vector<SpeedTest> tests;
  for (const int64_t depth : arguments.depths) {
    for (const int64_t count : arguments.prompts) tests.push_back({count, 0, depth});
    for (const int64_t count : arguments.generations) tests.push_back({0, count, depth});
    for (size_t i = 0; i < arguments.both.size(); i += 2) {
      tests.push_back({arguments.both[i], arguments.both[i + 1], depth});
    }
  }
  std::erase_if(tests, [](const SpeedTest& test) { return test.prompt + test.generated == 0; });
  if (tests.empty()) throw UsageError("there is nothing to measure: -p and -n are both 0");
  return tests;
}

// The architecture, and the type that most weights have.
std::string model_type(const ModelData& data) {
  std::map<std::string_view, int64_t> weights;
  for (const Tensor& tensor : data.tensors()) weights[tensor.format->name] += tensor.weights();
  const auto commonest =
      std::ranges::max_element(weights, {}, [](const auto& entry) { return entry.second; });
  return fmt::format("{} {}", data.metadata.text("general.architecture"), commonest->first);
}

// llama-bench's fields, and three of ours.
Record describe_run(const BenchArguments& arguments, const std::string& path, const ModelData& data,
                    int threads, int64_t micro_batch) {
  const auto device = open_device(arguments);
  const int64_t layers = Hyperparameters::read(data.metadata).layers;
  const int64_t wanted = arguments.gpu_layers < 0 ? layers : arguments.gpu_layers;
  const int64_t gpu_layers = device ? std::min(wanted, layers) : 0;
  const char* on_device = arguments.backend == "cuda" ? "CUDA" : "CUDA (emulated)";
  return {{"build_commit", "tileq " TILEQ_VERSION},
          {"build_number", 0},
          {"cpu_info", cpu_name()},
          {"gpu_info", device ? device->info().name : ""},
          {"backends", gpu_layers > 0 ? on_device : "CPU"},
          {"isa", isa_name(default_isa())},
          {"precision", arguments.precision},
          {"model_filename", path},
          {"model_type", model_type(data)},
          {"model_size", data.bytes()},
          {"model_n_params", data.weights()},
          {"n_batch", arguments.batch},
          {"n_ubatch", micro_batch},
          {"n_threads", threads},
          {"type_k", "f16"},
          {"type_v", "f16"},
          {"n_gpu_layers", gpu_layers},
          {"flash_attn", true},
          {"repack", !arguments.no_repack || gpu_layers == layers ||
                         std::ranges::none_of(data.tensors(), &Tensor::mapped)}};
}

void add_timings(const SpeedTest& test, const std::vector<double>& seconds, Record& record) {
  Mean times;
  Mean speeds;
  std::vector<int64_t> time_samples;
  std::vector<double> speed_samples;
  for (const double sample : seconds) {
    time_samples.push_back(std::llround(1e9 * sample));
    speed_samples.push_back(static_cast<double>(test.prompt + test.generated) / sample);
    times.add(1e9 * sample);
    speeds.add(speed_samples.back());
  }
  record.update({{"n_prompt", test.prompt},
                 {"n_gen", test.generated},
                 {"n_depth", test.depth},
                 {"test_time", fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)))},
                 {"avg_ns", std::llround(times.value())},
                 {"stddev_ns", std::llround(times.deviation())},
                 {"avg_ts", speeds.value()},
                 {"stddev_ts", speeds.deviation()},
                 {"test", test.name()},
                 {"samples_ns", time_samples},
                 {"samples_ts", speed_samples}});
}

Table bench_table(const Record& records) {
  Table table({"model", "size:", "params:", "backend", "threads:", "n_ubatch:", "test:", "t/s:"});
  for (const Record& record : records) {
    table.add({record["model_type"], size_text(record["model_size"]),
               fmt::format("{:.2f} M", record["model_n_params"].get<double>() / 1e6),
               record["backends"], record["n_threads"].dump(), record["n_ubatch"].dump(),
               record["test"],
               fmt::format("{:.2f} ± {:.2f}", record["avg_ts"].get<double>(),
                           record["stddev_ts"].get<double>())});
  }
  return table;
}

}  // namespace

void bench(const BenchArguments& arguments) {
  const std::vector<SpeedTest> tests = list_tests(arguments);
  const int64_t context = std::ranges::max(tests, {}, &SpeedTest::context).context();
  int64_t longest_prompt = 1;
  for (const SpeedTest& test : tests) {
    longest_prompt = std::max({longest_prompt, test.prompt, test.depth});
  }

  // A mistyped name should not cost the results before it.
  for (const std::string& path : arguments.models) {
    build_model_graph(open_model(path, Need::kWeights));
  }

  Record records = Record::array();
  for (const std::string& path : arguments.models) {
    const ModelData data = open_and_warn(path, Need::kWeights);
    for (const int64_t micro_batch : arguments.micro_batches) {
      for (const int threads : arguments.thread_counts) {
        BackendArguments backend = arguments;
        backend.threads = threads;
        Model model = load_model(
            data, backend, {std::min({micro_batch, arguments.batch, longest_prompt}), 1, context});
        const Record run = describe_run(arguments, path, data, threads, micro_batch);
        for (const SpeedTest& test : tests) {
          records.push_back(run);
          add_timings(test, time_test(model, test, arguments.repetitions), records.back());
          log("{}: {:.2f} t/s", test.name(), records.back()["avg_ts"].get<double>());
        }
        log_activity(model);
      }
    }
  }
  print_results(arguments.output, bench_table(records), records);
}

}  // namespace tileq::cli
