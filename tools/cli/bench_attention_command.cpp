#include <algorithm>

#include <nlohmann/json.hpp>

#include "pipeline/evaluate/statistics.h"
#include "tools/bench/attention_bench.h"
#include "tools/cli/commands.h"
#include "tools/cli/common.h"

namespace tileq::cli {

void bench_attention(const BenchAttentionArguments& arguments) {
  const AttentionShape shape{arguments.heads, arguments.key_heads, arguments.head_size,
                             arguments.depth};
  if (shape.heads % shape.key_heads != 0)
    throw UsageError(
        concat(shape.heads, " heads cannot share ", shape.key_heads, " KV heads evenly"));
  const cpu::Options options = cpu_options(arguments);
  log("backend: {}", cpu::make_backend(options)->description());
  AttentionBench bench(options, shape,
                       with_cache_types({.batch = std::ranges::max(arguments.tokens)}, arguments),
                       arguments.mebibytes << 20);

  auto records = nlohmann::ordered_json::array();
  Table table({"depth:", "tokens:", "method",
               "µs:", "spread:", "GOP/s:", "of ceiling:", "GB/s:", "of a read:"});
  for (const int64_t tokens : arguments.tokens) {
    // The ceilings are measured beside every repetition, as bench-matmul's are.
    std::vector<double> seconds;
    std::vector<double> operation_ceilings;
    std::vector<double> byte_ceilings;
    for (int round = 0; round < arguments.repetitions; ++round) {
      operation_ceilings.push_back(bench.ceiling_of_operations(tokens));
      byte_ceilings.push_back(bench.ceiling_of_bytes());
      seconds.push_back(bench.seconds(tokens));
    }
    const double time = median(seconds);
    const double spread = (std::ranges::max(seconds) - std::ranges::min(seconds)) / time;
    const double operations = bench.operations(tokens) / time;
    const double bytes = bench.cache_bytes() / time;
    const double operation_share = operations / median(operation_ceilings);
    const double byte_share = bytes / median(byte_ceilings);
    records.push_back({{"depth", shape.depth},
                       {"tokens", tokens},
                       {"method", bench.method(tokens)},
                       {"microseconds", 1e6 * time},
                       {"spread", spread},
                       {"gops", operations / 1e9},
                       {"gbps", bytes / 1e9},
                       {"share_of_gops", operation_share},
                       {"share_of_gbps", byte_share}});
    const auto percent = [](double share) { return fmt::format("{:.0f}%", 100 * share); };
    table.add({concat(shape.depth), concat(tokens), std::string(bench.method(tokens)),
               fmt::format("{:.0f}", 1e6 * time), percent(spread),
               fmt::format("{:.0f}", operations / 1e9), percent(operation_share),
               fmt::format("{:.1f}", bytes / 1e9), percent(byte_share)});
  }
  print_results(arguments.output, table, records);
}

}  // namespace tileq::cli
