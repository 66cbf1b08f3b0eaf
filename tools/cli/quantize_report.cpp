#include "tools/cli/quantize_report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "ggml/gguf.h"
#include "models/engines.h"
#include "tools/cli/common.h"

namespace tileq::cli {
namespace {

void log_fallbacks(const Quantization& quantization) {
  std::map<std::string, std::vector<std::string>> names_by_cause;
  for (const Conversion& each : quantization.conversions()) {
    if (each.type.replaced != nullptr) {
      names_by_cause[fmt::format("llama.cpp lacks {}, so {} is used", each.type.replaced->name,
                                 each.type.wanted->name)]
          .push_back(each.source.name);
    }
    if (each.type.format == each.type.wanted) continue;
    const std::string cause = fmt::format("rows of {} are not whole {} blocks of {}, so {} is used",
                                          each.source.columns(), each.type.wanted->name,
                                          each.type.wanted->block_weights, each.type.format->name);
    names_by_cause[cause].push_back(each.source.name);
  }
  for (const auto& [cause, names] : names_by_cause) {
    log("fallback: {} for {}", cause, first_and_more(names));
  }
}

bool can_run(const ModelData& model) {
  try {
    build_model_graph(model);
    return true;
  } catch (const Error&) {
    return false;
  }
}

struct RoleTotals {
  std::string role;
  std::set<std::string_view> types{};
  int64_t tensors = 0;
  int64_t weights = 0;
  int64_t bytes_before = 0;
  int64_t bytes = 0;
  double squared_error = 0;
  double squared_weights = 0;

  void add(const Conversion& conversion) {
    const Tensor& source = conversion.source;
    types.insert(conversion.type.format->name);
    ++tensors;
    weights += source.weights();
    bytes_before += source.bytes();
    bytes += source.rows() * conversion.type.format->row_bytes(source.columns());
    squared_error += conversion.squared_error;
    squared_weights += conversion.squared_weights;
  }

  std::vector<std::string> cells() const {
    return {role,
            fmt::format("{}", fmt::join(types, ", ")),
            std::to_string(tensors),
            size_text(bytes_before),
            size_text(bytes),
            fmt::format("{:.3f}", 8.0 * static_cast<double>(bytes) /
                                      static_cast<double>(std::max<int64_t>(weights, 1))),
            fmt::format("{:.3f}%",
                        squared_error == 0 ? 0 : 100 * std::sqrt(squared_error / squared_weights))};
  }
};

}  // namespace

void log_plan(const Quantization& quantization, const Recipe& recipe, const ModelData& source) {
  for (const std::string& sentence : idle_settings(recipe, source)) log("warning: {}", sentence);
  log_fallbacks(quantization);
  bool is_redone = false;
  bool is_coarse = false;
  std::set<std::string_view> foreign;
  for (const Conversion& each : quantization.conversions()) {
    const Format& format = *each.type.format;
    is_redone |= each.source.format->is_coded() && &format != each.source.format;
    is_coarse |= each.is_fitted() && format.coding.code_bits() <= 2;
    if (!reads(Engine::kLlamaCpp, format)) foreign.insert(format.name);
  }
  if (is_redone) log("warning: the source is already quantized, and its error carries over");
  if (is_coarse && !recipe.guided)
    log("warning: 2-bit types need --imatrix or --calibration to be of any use");
  if (!foreign.empty() && recipe.preset.format != nullptr &&
      recipe.preset.format->is_in_llama_cpp()) {
    log("warning: some tensors are {}, which llama.cpp does not read; --engine llama.cpp keeps to "
        "its types",
        fmt::join(foreign, ", "));
  }
}

std::string engines_line(const Quantization& quantization, const ModelData& source) {
  const ModelData& result = quantization.result();
  std::vector<std::string_view> names;
  for (const Engine engine : {Engine::kLlamaCpp, Engine::kIk}) {
    if (runs_in(engine, result)) names.push_back(engine_name(engine));
  }
  const bool is_known = can_run(source);
  if (is_known && std::ranges::none_of(result.tensors(), [](const Tensor& tensor) {
        return tensor.format->is_foreign;
      }))
    names.emplace_back("tileq");
  if (names.empty()) return "Runs in: no engine that tileq knows\n";
  return fmt::format("Runs in: {}{}\n", fmt::join(names, ", "),
                     is_known ? "" : " (judging by its types alone)");
}

std::string plan_table(const Quantization& quantization, const Shards& shards) {
  const ModelData& result = quantization.result();
  Table table({"tensor", "shape", "from", "to", "bytes:", "reason"});
  for (const Conversion& each : quantization.conversions()) {
    const TypeChoice& type = each.type;
    table.add({each.source.name, shape_text(each.source.shape),
               std::string(each.source.format->name), std::string(type.format->name),
               std::to_string(result.tensor(each.source.name).bytes()),
               type.format == type.wanted
                   ? type.reason
                   : fmt::format("{}, falling back from {}", type.reason, type.wanted->name)});
  }
  const int64_t bytes = GgufWriter(result, shards).total_bytes();
  return table.markdown() +
         fmt::format("\nFile size: {} bytes ({}){}, {:.3f} bits a weight\n", bytes,
                     size_text(bytes),
                     shards.empty() ? "" : concat(" in ", shards.size(), " shards"),
                     8.0 * static_cast<double>(result.bytes()) /
                         static_cast<double>(std::max<int64_t>(result.weights(), 1)));
}

std::string closing_table(const Quantization& quantization) {
  std::vector<RoleTotals> roles;
  std::map<std::string, size_t> places;
  RoleTotals total{"total"};
  for (const Conversion& each : quantization.conversions()) {
    const std::string role =
        each.source.rows() == 1 ? "norms, biases" : tensor_role(each.source.name);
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

}  // namespace tileq::cli
