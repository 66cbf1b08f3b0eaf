#include <algorithm>
#include <charconv>
#include <ctime>

#include <fmt/chrono.h>
#include <nlohmann/json.hpp>

#include "tools/checkpoint/checkpoint.h"
#include "tools/cli/common.h"
#include "tools/evaluate/matmul_bench.h"
#include "tools/evaluate/model_bench.h"
#include "tools/models/model_graph.h"
#include "tools/text/table.h"

namespace tileq::cli {
namespace {

using Record = nlohmann::ordered_json;

void print_results(const std::string& output, const Table& table, const Record& records) {
  if (output == "md") print(table.markdown());
  if (output == "csv") print(to_csv(records));
  if (output == "json") print(to_json(records));
  if (output == "jsonl") {
    for (const Record& record : records) print(to_json(record, -1));
  }
}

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

// llama-bench's fields, and two of ours.
Record describe_run(const BenchArguments& arguments, const std::string& path, const ModelData& data,
                    int threads, int64_t micro_batch) {
  return {{"build_commit", "tileq " TILEQ_VERSION},
          {"build_number", 0},
          {"cpu_info", cpu_name()},
          {"gpu_info", ""},
          {"backends", "CPU"},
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
          {"n_gpu_layers", 0},
          {"flash_attn", true}};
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

struct MatmulCase {
  const Format* format;
  int64_t rows = 0;
  int64_t columns = 0;
};

MatmulCase parse_case(const std::string& type, const std::string& shape) {
  MatmulCase result{&format_named(type)};
  const char* end = shape.data() + shape.size();
  const char* cross = std::from_chars(shape.data(), end, result.rows).ptr;
  if (*cross != 'x' || std::from_chars(cross + 1, end, result.columns).ptr != end) {
    fail("the shape '", shape, "' is not ROWSxCOLUMNS");
  }
  check_shape({shape, result.format, {result.columns, result.rows}, {}});
  return result;
}

// The ceilings are measured beside every repetition, because a shared machine's change by the
// minute.
Record measure_case(const MatmulCase& test, int64_t tokens, cpu::Method method, int repetitions,
                    MatmulBench& bench, const CpuCeilings& ceilings) {
  const double error = bench.error(tokens);
  std::vector<double> seconds;
  std::vector<double> operation_ceilings;
  std::vector<double> byte_ceilings;
  for (int i = 0; i < repetitions; ++i) {
    operation_ceilings.push_back(ceilings.operations_per_second(method));
    byte_ceilings.push_back(ceilings.bytes_per_second());
    seconds.push_back(bench.seconds(tokens));
  }
  const double time = median(seconds);
  const double operations =
      2.0 * static_cast<double>(test.rows * test.columns) * static_cast<double>(tokens) / time;
  const double bytes = static_cast<double>(test.rows * test.format->row_bytes(test.columns)) / time;
  return {{"type", test.format->name},
          {"rows", test.rows},
          {"columns", test.columns},
          {"tokens", tokens},
          {"method", cpu::method_name(method)},
          {"microseconds", 1e6 * time},
          {"spread", (std::ranges::max(seconds) - std::ranges::min(seconds)) / time},
          {"gops", operations / 1e9},
          {"gbps", bytes / 1e9},
          {"error", error},
          {"ceiling_gops", median(operation_ceilings) / 1e9},
          {"ceiling_gbps", median(byte_ceilings) / 1e9},
          {"share_of_gops", operations / median(operation_ceilings)},
          {"share_of_gbps", bytes / median(byte_ceilings)}};
}

Table matmul_table(const Record& records) {
  Table table({"type", "shape", "tokens:", "method",
               "µs:", "spread:", "GOP/s:", "of ceiling:", "GB/s:", "of a read:", "error:"});
  for (const Record& record : records) {
    const auto number = [&](const char* key, int digits) {
      return fmt::format("{:.{}f}", record[key].get<double>(), digits);
    };
    const auto percent = [&](const char* key, int digits) {
      return fmt::format("{:.{}f}%", 100 * record[key].get<double>(), digits);
    };
    table.add({record["type"], record["rows"].dump() + "x" + record["columns"].dump(),
               record["tokens"].dump(), record["method"], number("microseconds", 0),
               percent("spread", 0), number("gops", 0), percent("share_of_gops", 0),
               number("gbps", 1), percent("share_of_gbps", 0), percent("error", 5)});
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
    const ModelData data = open_model(path, Need::kWeights);
    for (const int64_t micro_batch : arguments.micro_batches) {
      for (const int threads : arguments.thread_counts) {
        BackendArguments backend = arguments;
        backend.threads = threads;
        Model model = load_model(
            data, backend, {std::min({micro_batch, arguments.batch, longest_prompt}), 1, context});
        for (const SpeedTest& test : tests) {
          records.push_back(describe_run(arguments, path, data, threads, micro_batch));
          add_timings(test, time_test(model, test, arguments.repetitions), records.back());
          log("{}: {:.2f} t/s", test.name(), records.back()["avg_ts"].get<double>());
        }
      }
    }
  }
  print_results(arguments.output, bench_table(records), records);
}

void bench_matmul(const BenchMatmulArguments& arguments) {
  std::vector<MatmulCase> cases;
  for (const std::string& shape : arguments.shapes) {
    for (const std::string& type : arguments.types) {
      cases.push_back(as_usage([&] { return parse_case(type, shape); }));
    }
  }
  cpu::Options options = cpu_options(arguments);
  for (const cpu::Method method :
       {cpu::Method::kFloat, cpu::Method::kDirect, cpu::Method::kFolded}) {
    if (cpu::method_name(method) == arguments.method) options.method = method;
  }
  const auto backend = open_backend(arguments, options);
  const int64_t total_bytes = arguments.mebibytes << 20;
  const CpuCeilings ceilings(options, total_bytes);

  Record records = Record::array();
  {
    ProgressBar bar(std::ssize(cases) * std::ssize(arguments.tokens));
    for (const MatmulCase& test : cases) {
      MatmulBench bench(*backend,
                        gaussian_matrix(*test.format, test.rows, test.columns, options.threads),
                        std::ranges::max(arguments.tokens), total_bytes);
      for (const int64_t tokens : arguments.tokens) {
        const cpu::Plan plan =
            cpu::choose_plan(*test.format, options.isa, options.precision, tokens, options.method);
        records.push_back(
            measure_case(test, tokens, plan.method, arguments.repetitions, bench, ceilings));
        bar.show(std::ssize(records));
      }
    }
  }
  print_results(arguments.output, matmul_table(records), records);
}

}  // namespace tileq::cli
