#include <algorithm>
#include <ctime>
#include <functional>
#include <utility>

#include <fmt/chrono.h>
#include <nlohmann/json.hpp>

#include "models/architecture.h"
#include "models/checkpoint/checkpoint.h"
#include "models/model_graph.h"
#include "pipeline/hub.h"
#include "tools/bench/model_bench.h"
#include "tools/cli/commands.h"
#include "tools/cli/common.h"
#include "tools/report/table.h"

namespace tileq::cli {
namespace {

using Record = nlohmann::ordered_json;

std::vector<SpeedTest> list_tests(const BenchArguments& arguments) {
  if (arguments.both.size() % 2 != 0) throw UsageError("-pg takes two numbers: PP,TG");
  if (arguments.after.size() % 2 != 0) throw UsageError("-gp takes two numbers: PP,TG");
  std::vector<SpeedTest> tests;
  for (const int64_t depth : arguments.depths) {
    for (const int64_t count : arguments.prompts) tests.push_back({count, 0, depth});
    for (const int64_t count : arguments.generations) tests.push_back({0, count, depth});
    for (size_t i = 0; i < arguments.both.size(); i += 2) {
      tests.push_back({arguments.both[i], arguments.both[i + 1], depth});
    }
    for (size_t i = 0; i < arguments.after.size(); i += 2) {
      tests.push_back({0, arguments.after[i + 1], depth + arguments.after[i]});
    }
  }
  std::erase_if(tests, [](const SpeedTest& test) { return test.prompt + test.generated == 0; });
  if (tests.empty()) throw UsageError("there is nothing to measure: -p and -n are both 0");
  return tests;
}

// One value from each of the lists that need the model loaded again.
struct Setup : RunOptions {
  int64_t batch = 0;
  int64_t micro_batch = 0;
  int64_t sequences = 0;
};

std::vector<Setup> list_setups(const BenchArguments& arguments) {
  std::vector<Setup> setups = {Setup{arguments}};
  const auto vary = [&](auto field, const auto& values) {
    for (const Setup& setup : std::exchange(setups, {})) {
      for (const auto& value : values) std::invoke(field, setups.emplace_back(setup)) = value;
    }
  };
  vary(&Setup::gpu_layers, arguments.gpu_layer_counts);
  vary(
      [](Setup & own) -> auto& { return own.placement.cpu_expert_layers; },
      arguments.cpu_expert_layer_counts);
  vary(
      [](Setup & own) -> auto& { return own.placement.tensor_split; }, arguments.tensor_splits);
  vary(&Setup::batch, arguments.batches);
  vary(&Setup::micro_batch, arguments.micro_batches);
  vary(&Setup::cache_type_k, arguments.key_types);
  vary(&Setup::cache_type_v, arguments.value_types);
  vary(&Setup::threads, arguments.thread_counts);
  vary(&Setup::sequences, arguments.sequence_counts);
  return setups;
}

// The architecture, and the type that most weights have.
std::string model_type(const ModelData& data) {
  std::map<std::string_view, int64_t> weights;
  for (const Tensor& tensor : data.tensors()) weights[tensor.format->name] += tensor.weights();
  const auto commonest =
      std::ranges::max_element(weights, {}, [](const auto& entry) { return entry.second; });
  return fmt::format("{} {}", data.metadata.text("general.architecture"), commonest->first);
}

// llama-bench's fields, and some of ours.
Record describe_run(const Setup& arguments, const std::string& path, const ModelData& data) {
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
          {"n_ubatch", arguments.micro_batch},
          {"n_threads", arguments.threads},
          {"type_k", arguments.cache_type_k},
          {"type_v", arguments.cache_type_v},
          {"n_gpu_layers", gpu_layers},
          {"n_cpu_moe",
           arguments.placement.cpu_experts ? layers : arguments.placement.cpu_expert_layers},
          {"tensor_split", arguments.placement.tensor_split},
          {"flash_attn", true},
          {"repack", !arguments.no_repack || gpu_layers == layers ||
                         std::ranges::none_of(data.tensors(), &Tensor::mapped)},
          {"n_parallel", arguments.sequences}};
}

void add_timings(const SpeedTest& test, const SpeedSamples& samples, Record& record) {
  Mean times;
  Mean speeds;
  std::vector<int64_t> time_samples;
  std::vector<double> speed_samples;
  for (const double sample : samples.seconds) {
    time_samples.push_back(std::llround(1e9 * sample));
    speed_samples.push_back(static_cast<double>(test.timed_tokens()) / sample);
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
                 {"launches_per_token",
                  static_cast<double>(samples.launches) / static_cast<double>(test.timed_tokens())},
                 {"samples_ns", time_samples},
                 {"samples_ts", speed_samples}});
}

Table bench_table(const BenchArguments& arguments, const Record& records) {
  std::vector<std::string> headings = {"model", "size:", "params:", "backend"};
  std::vector<const char*> fields;
  for (const auto& [heading, field, is_shown] :
       {std::tuple{"ngl:", "n_gpu_layers", arguments.gpu_layer_counts.size() > 1},
        {"n_cpu_moe:", "n_cpu_moe", arguments.cpu_expert_layer_counts.size() > 1},
        {"ts", "tensor_split", arguments.tensor_splits.size() > 1},
        {"threads:", "n_threads", true},
        {"n_batch:", "n_batch", arguments.batches.size() > 1},
        {"n_ubatch:", "n_ubatch", true},
        {"type_k:", "type_k", arguments.key_types != BenchArguments().key_types},
        {"type_v:", "type_v", arguments.value_types != BenchArguments().value_types}}) {
    if (!is_shown) continue;
    headings.emplace_back(heading);
    fields.push_back(field);
  }
  headings.insert(headings.end(), {"test:", "t/s:"});
  Table table(headings);
  for (const Record& record : records) {
    std::vector<std::string> cells = {
        record["model_type"], size_text(record["model_size"]),
        fmt::format("{:.2f} M", record["model_n_params"].get<double>() / 1e6), record["backends"]};
    for (const char* field : fields) {
      const Record& value = record[field];
      cells.push_back(value.is_string() ? value.get<std::string>() : value.dump());
    }
    cells.push_back(record["test"]);
    cells.push_back(fmt::format("{:.2f} ± {:.2f}", record["avg_ts"].get<double>(),
                                record["stddev_ts"].get<double>()));
    table.add(cells);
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
  Console console;
  std::map<std::string, std::string> places;
  for (const std::string& path : arguments.models) {
    places[path] = locate_model(path, console);
    build_model_graph(open_model(places[path], Need::kWeights));
  }

  Record records = Record::array();
  for (const std::string& path : arguments.models) {
    const ModelData data = open_and_warn(places[path], Need::kWeights, console);
    for (const Setup& setup : list_setups(arguments)) {
      const int64_t batch =
          std::min({setup.micro_batch, setup.batch, longest_prompt * setup.sequences});
      Context model =
          load_model(data, setup, {batch, setup.sequences, context, setup.sequences}, console);
      const Record run = describe_run(setup, path, data);
      for (SpeedTest test : tests) {
        test.sequences = setup.sequences;
        records.push_back(run);
        add_timings(test, time_test(model, test, arguments.repetitions), records.back());
        log("{}: {:.2f} t/s", test.name(), records.back()["avg_ts"].get<double>());
      }
      log_activity(model, console);
    }
  }
  print_results(arguments.output, bench_table(arguments, records), records);
}

}  // namespace tileq::cli
