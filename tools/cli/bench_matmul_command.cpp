#include <algorithm>
#include <charconv>
#include <cmath>

#include <nlohmann/json.hpp>

#include "backends/cuda/backend.h"
#include "ggml/kernel_form.h"
#include "quants/interleaved.h"
#include "tools/bench/cpu_bench.h"
#include "tools/bench/cublas_baseline.h"
#include "tools/bench/device_bench.h"
#include "tools/cli/commands.h"
#include "tools/cli/common.h"

namespace tileq::cli {
namespace {

using Record = nlohmann::ordered_json;
using Benches = std::vector<std::unique_ptr<MatmulBench>>;

struct MatmulCase {
  const Format* format;
  int64_t rows = 0;
  int64_t columns = 0;
  OutlierChannels outliers{};
  BenchExperts experts{};
};

MatmulCase parse_case(const std::string& type, const std::string& shape,
                      const OutlierChannels& outliers) {
  MatmulCase result{.format = &format_named(type), .outliers = outliers};
  const char* end = shape.data() + shape.size();
  const char* cross = std::from_chars(shape.data(), end, result.rows).ptr;
  if (*cross != 'x' || std::from_chars(cross + 1, end, result.columns).ptr != end) {
    fail("the shape '", shape, "' is not ROWSxCOLUMNS");
  }
  check_shape({shape, result.format, {result.columns, result.rows}, {}});
  if (outliers.count > result.columns)
    fail(outliers.count, " outliers do not fit in ", result.columns, " columns");
  if (!(outliers.size >= 1 && outliers.size <= 1e9F))
    fail("the size of outliers is ", outliers.size, ", but must be from 1 to 1e9");
  return result;
}

struct Timings {
  Timings(const MatmulCase& test, int64_t count, MatmulBench& kernel)
      : tokens(count), bench(kernel), error(bench.error(tokens)) {
    // Several times what any kernel's rounding costs.
    constexpr double kMostError = 0.05;
    if (!(error <= kMostError)) {
      fail(test.format->name, " times ", tokens, " tokens, by the method ", bench.method(tokens),
           ", is off by ", 100 * error, "%, so its speed means nothing");
    }
  }

  // The ceilings are measured beside every repetition, because a shared machine's change by the
  // second.
  void repeat() {
    operation_ceilings.push_back(bench.ceiling_of_operations(tokens));
    byte_ceilings.push_back(bench.ceiling_of_bytes());
    seconds.push_back(bench.seconds(tokens));
  }

  int64_t tokens;
  MatmulBench& bench;
  double error;
  std::vector<double> seconds;
  std::vector<double> operation_ceilings;
  std::vector<double> byte_ceilings;
};

Record describe(const MatmulCase& test, const Timings& timings) {
  const auto& [tokens, bench, error, seconds, operation_ceilings, byte_ceilings] = timings;
  const double time = median(seconds);
  const double operations = 2.0 * static_cast<double>(test.rows * test.columns) *
                            static_cast<double>(tokens * test.experts.used) / time;
  // How many experts some token is expected to choose.
  const auto experts = static_cast<double>(test.experts.count);
  const double busy =
      experts * (1 - std::pow(1 - static_cast<double>(test.experts.used) / experts, tokens));
  const double bytes = busy *
                       static_cast<double>(bench.weight_bytes().value_or(
                           test.rows * test.format->row_bytes(test.columns))) /
                       time;
  return {{"type", test.format->name},
          {"rows", test.rows},
          {"columns", test.columns},
          {"tokens", tokens},
          {"outliers", test.outliers.count},
          {"method", bench.method(tokens)},
          {"shared_bytes", bench.shared_bytes(tokens)},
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

OutlierChannels outliers_of(const BenchMatmulArguments& arguments) {
  return {arguments.outliers, arguments.outlier_size};
}

Benches make_benches(const BenchMatmulArguments& arguments, std::optional<cuda::Preparation>& gpu,
                     const Tensor& matrix, std::span<const CublasBaseline> baselines) {
  cpu::Options options = cpu_options(arguments);
  for (const Method method : kMethods) {
    if (method_name(method) == arguments.method) options.method = method;
  }
  const BenchSize size{std::ranges::max(arguments.tokens), arguments.mebibytes << 20,
                       outliers_of(arguments)};
  Benches benches;
  if (arguments.experts > 0) {
    benches.push_back(
        make_experts_bench(options, matrix, size, {arguments.experts, arguments.experts_used}));
  } else if (!gpu) {
    benches.push_back(make_cpu_bench(options, matrix, size));
  } else if (!arguments.method.starts_with("cublas")) {
    gpu->add(kernel_form(matrix).matrix.value_or(matrix).format, cuda::Use::kPlain);
    cuda::Choices choices = gpu->choices();
    choices.method = options.method;
    benches.push_back(make_device_bench(gpu->device(), choices, matrix, size, options.threads));
  }
  if (!gpu || (!matrix.format->is_coded() && !benches.empty())) return benches;
  for (const CublasBaseline baseline : baselines)
    benches.push_back(make_cublas_bench(gpu->device(), baseline, matrix, size, options.threads));
  return benches;
}

// On a GPU, both come too unless a method is forced.
std::vector<CublasBaseline> wanted_baselines(const BenchMatmulArguments& arguments) {
  for (const CublasBaseline baseline : kCublasBaselines) {
    if (method_name(baseline) != arguments.method) continue;
    if (arguments.backend != "cuda")
      throw UsageError(concat("--method ", arguments.method, " needs --backend cuda"));
    return {baseline};
  }
  if (arguments.backend != "cuda" || arguments.method != "auto") return {};
  try {
    load_cublas();
  } catch (const Error& error) {
    log("warning: there is no baseline: {}", error.what());
    return {};
  }
  return {kCublasBaselines.begin(), kCublasBaselines.end()};
}

}  // namespace

void bench_matmul(const BenchMatmulArguments& arguments) {
  std::vector<MatmulCase> cases;
  for (const std::string& shape : arguments.shapes) {
    for (const std::string& type : arguments.types) {
      cases.push_back(as_usage([&] { return parse_case(type, shape, outliers_of(arguments)); }));
      if (arguments.experts > 0) cases.back().experts = {arguments.experts, arguments.experts_used};
    }
  }
  if (arguments.experts > 0 && (arguments.backend != "cpu" || arguments.act_order))
    throw UsageError("--experts needs --backend cpu, and no --act-order");
  if (arguments.experts > 0 && arguments.experts_used > arguments.experts)
    throw UsageError(concat("a token cannot use ", arguments.experts_used, " of ",
                            arguments.experts, " experts"));
  if (arguments.gpu_layers >= 0) log("warning: -ngl has no effect here: --backend decides");
  const auto device = open_device(arguments);
  const std::vector<CublasBaseline> baselines = wanted_baselines(arguments);
  const cpu::Options options = cpu_options(arguments);
  const auto backend =
      device ? cuda::make_backend(device, {options.precision}) : cpu::make_backend(options);
  log("backend: {}", backend->description());

  Console console;
  std::optional<cuda::Preparation> gpu;
  if (device) gpu.emplace(device, cuda_options(arguments, console));

  Record records = Record::array();
  {
    const int64_t runs = std::ssize(cases) * arguments.repetitions;
    ProgressBar bar(0);
    int64_t done = 0;
    for (const MatmulCase& test : cases) {
      // Interleaved rows are plain once they are loaded.
      Tensor matrix = gaussian_matrix(plain_rows(*test.format), test.rows, test.columns,
                                      arguments.threads, 1, test.outliers);
      if (arguments.act_order && test.format->is_grouped())
        matrix = with_act_order(std::move(matrix));
      const Benches benches = make_benches(arguments, gpu, matrix, baselines);
      std::vector<Timings> all;
      for (const int64_t tokens : arguments.tokens) {
        for (const auto& bench : benches) all.emplace_back(test, tokens, *bench);
      }
      // In turns, so that a slow spell does not look like a slow token count.
      for (int round = 0; round < arguments.repetitions; ++round) {
        for (Timings& timings : all) timings.repeat();
        bar.show(++done, runs);
      }
      for (const Timings& timings : all) records.push_back(describe(test, timings));
    }
  }
  print_results(arguments.output, matmul_table(records), records);
}

}  // namespace tileq::cli
