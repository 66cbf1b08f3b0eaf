// The commands that write a GGUF file.
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "ggml/checksums.h"
#include "ggml/gguf.h"
#include "tools/checkpoint/checkpoint.h"
#include "tools/checkpoint/fused_gates.h"
#include "tools/cli/common.h"
#include "tools/models/random_model.h"
#include "tools/quantize/quantize.h"
#include "tools/text/table.h"

namespace tileq::cli {
namespace {

Recipe parse_recipe(const QuantizeArguments& arguments) {
  const auto type = [](const std::string& name) {
    return name.empty() ? nullptr : &target_named(name);
  };
  const Recipe recipe = as_usage([&] {
    return Recipe{preset_named(arguments.type), arguments.pure, type(arguments.output_type),
                  type(arguments.embedding_type), arguments.allow_requantize};
  });
  if (recipe.preset.format == nullptr &&
      (recipe.output_type != nullptr || recipe.embedding_type != nullptr)) {
    throw UsageError("COPY changes no types, so it takes no type options");
  }
  if (recipe.preset.is_mix && !recipe.pure) {
    log("warning: {} gives {} to every layer here; llama-quantize's mix gives some tensors more",
        arguments.type, recipe.preset.format->name);
  }
  return recipe;
}

void log_fallbacks(const Quantization& quantization) {
  std::map<std::string, std::vector<std::string>> names_by_cause;
  for (const Conversion& each : quantization.conversions()) {
    if (each.type.format == each.type.wanted) continue;
    const std::string cause = fmt::format("rows of {} are not whole {} blocks of {}, so {} is used",
                                          each.source.columns(), each.type.wanted->name,
                                          each.type.wanted->block_weights, each.type.format->name);
    names_by_cause[cause].push_back(each.source.name);
  }
  for (const auto& [cause, names] : names_by_cause) {
    log("fallback: {} for {}{}", cause, names[0],
        names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : "");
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

void write_model(const ModelData& source, const Recipe& recipe,
                 const QuantizeArguments& arguments) {
  const Stopwatch watch;
  const EncodeOptions options{.effort = arguments.effort};
  Quantization quantization(source, recipe, options);
  log("writing {} tensors with {} threads and {} kernels", source.tensors().size(),
      arguments.threads, isa_name(options.isa));
  log_fallbacks(quantization);
  const auto is_redone = [](const Conversion& each) {
    return each.source.format->is_coded() && each.type.format != each.source.format;
  };
  std::optional<ModelData> fused;
  if (std::ranges::any_of(quantization.conversions(), is_redone)) {
    log("warning: the source is already quantized, and its error carries over");
    // Halves that were imported with different types or column orders may now agree.
    if (source.metadata.text("general.architecture", "") == "phi3")
      fused = fuse_gates(quantization.result());
  }
  {
    const InterruptGuard guard;
    ProgressBar bar(source.weights());
    write_gguf(fused ? *fused : quantization.result(), arguments.output, arguments.threads,
               [&](int64_t done) {
                 InterruptGuard::check();
                 bar.show(done);
               });
  }
  print(closing_table(quantization));
  log("wrote {} in {:.1f} s", arguments.output, watch.seconds());
}

}  // namespace

void quantize(const QuantizeArguments& arguments) {
  const Recipe recipe = parse_recipe(arguments);
  // llama-quantize lets OUT be left out. Here that would read its THREADS as the number of a type.
  if (find_format(arguments.output) != nullptr || arguments.output.find("_K_") == 2) {
    if (arguments.type.find_first_not_of("0123456789") == std::string::npos) {
      throw UsageError("name the output file between the model and the type");
    }
  }
  const ModelData source = open_and_warn(arguments.input, Need::kWholeFile);
  // Damage would otherwise come out with fresh checksums.
  if (source.metadata.find(kChecksumsKey) != nullptr) {
    const Verification verification = verify_tensors(source);
    if (!verification.problems.empty()) fail(arguments.input, ": ", verification.problems[0]);
  }
  write_model(source, recipe, arguments);
}

void convert(const QuantizeArguments& arguments) {
  QuantizeArguments settings = arguments;
  settings.pure = true;
  if (settings.type == "auto") settings.type = "COPY";
  quantize(settings);
}

void write_speed_model(const QuantizeArguments& arguments) {
  Recipe recipe = parse_recipe(arguments);
  recipe.pure = true;
  if (recipe.preset.format != nullptr && recipe.preset.format->is_coded()) {
    recipe.output_type = &format_named("Q6_K");
  }
  write_model(standard_speed_model(), recipe, arguments);
}

}  // namespace tileq::cli
