// The commands that write a GGUF file.
#include <fmt/ranges.h>

#include <set>

#include "models/text/text.h"
#include "tools/cli/commands.h"
#include "tools/cli/common.h"

namespace tileq::cli {
namespace {

struct RoleTotals {
  std::string role;
  std::set<std::string_view> types{};
  int64_t tensors = 0;
  int64_t weights = 0;
  int64_t bytes_before = 0;
  int64_t bytes = 0;
  ErrorSums sums{};

  void add(const PlannedTensor& tensor) {
    types.insert(tensor.to->name);
    ++tensors;
    weights += tensor.weights;
    bytes_before += tensor.bytes_before;
    bytes += tensor.bytes;
    sums += tensor;
  }

  std::vector<std::string> cells() const {
    return {role,
            fmt::format("{}", fmt::join(types, ", ")),
            std::to_string(tensors),
            size_text(bytes_before),
            size_text(bytes),
            fmt::format("{:.3f}", bits_per_weight(bytes, weights)),
            fmt::format("{:.3f}%", 100 * relative_error(sums))};
  }
};

std::string engines_line(const QuantizeResult& result) {
  if (result.engines.empty()) return "Runs in: no engine that tileq knows\n";
  return fmt::format("Runs in: {}{}\n", fmt::join(result.engines, ", "),
                     result.is_known ? "" : " (judging by its types alone)");
}

std::string plan_table(const QuantizeResult& result, const Estimate& estimate) {
  Table table({"tensor", "shape", "from", "to", "bytes:", "reason"});
  for (const PlannedTensor& each : result.tensors) {
    table.add({each.name, shape_text(each.shape), std::string(each.from->name),
               std::string(each.to->name), std::to_string(each.bytes), each.reason});
  }
  return table.markdown() + '\n' + estimate_line(estimate) +
         fmt::format("File size: {} bytes ({}){}, {:.3f} bits a weight\n", result.file_bytes,
                     size_text(result.file_bytes),
                     result.is_split ? concat(" in ", result.files.size(), " shards") : "",
                     result.bits_per_weight);
}

// Sizes and errors by role.
std::string closing_table(const QuantizeResult& result) {
  std::vector<RoleTotals> roles;
  std::map<std::string, size_t> places;
  RoleTotals total{"total"};
  for (const PlannedTensor& each : result.tensors) {
    const bool is_vector = each.shape.empty() || each.shape[0] == each.weights;
    const std::string role = is_vector ? "norms, biases" : tensor_role(each.name);
    if (places.emplace(role, roles.size()).second) roles.push_back({role});
    roles[places[role]].add(each);
    total.add(each);
  }
  total.types.clear();
  Table table({"role", "type", "tensors:", "before:", "after:", "bits/weight:", "RMS error:"});
  for (const RoleTotals& role : roles) table.add(role.cells());
  table.add(total.cells());
  return table.markdown();
}

struct BudgetConsole : Console {
  void output(std::string_view rules) override { print(concat("--custom-q '", rules, "'\n\n")); }
};

template <class Options>
void run(QuantizeResult (*job)(const Options&, Monitor&), const Options& options) {
  BudgetConsole console;
  const QuantizeResult result = job(options, console);
  if (result.estimate) return print(plan_table(result, *result.estimate) + engines_line(result));
  print(concat(closing_table(result), '\n', engines_line(result)));
  log("wrote {} in {:.1f} s", first_and_more(result.files), result.seconds);
}

// llama-quantize lets OUT be left out, and then TYPE and THREADS come a place early.
QuantizeOptions with_output_named(QuantizeOptions options) {
  const std::string& threads = options.type;
  if (!find_preset(options.output) || threads.find_first_not_of("0123456789") != std::string::npos)
    return options;
  if (!threads.empty()) {
    options.run.threads = threads.size() > 4 ? 0 : std::stoi(threads);
    if (options.run.threads < 1 || options.run.threads > kMaxThreads)
      throw UsageError(concat("THREADS must be from 1 to ", kMaxThreads));
  }
  options.type = options.output;
  options.output = default_output(options.input, options.type);
  return options;
}

}  // namespace

void quantize(const QuantizeOptions& options) { run(quantize_model, with_output_named(options)); }
void convert(const ConvertOptions& options) { run(convert_model, options); }
void speed_model(const SpeedModelOptions& options) { run(write_speed_model, options); }

}  // namespace tileq::cli
