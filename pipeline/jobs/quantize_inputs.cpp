#include "pipeline/jobs/quantize_inputs.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/arithmetic.h"
#include "base/placeholder.h"
#include "models/architecture.h"
#include "models/checkpoint/fused_gates.h"
#include "models/text/text.h"
#include "models/tokenizer/tokenizer.h"
#include "pipeline/quantize/pasted.h"
#include "pipeline/quantize/shell_words.h"

namespace tileq {
namespace {

constexpr int64_t kCalibrationContext = 512;
constexpr int64_t kCalibrationTokens = 64000;
constexpr int64_t kLeastCalibrationTokens = 16000;

bool is_left_out(const QuantizeOptions& options, const std::string& name) {
  const auto is_in_name = [&](const std::string& part) {
    return name.find(part) != std::string::npos;
  };
  return std::ranges::any_of(options.excluded, is_in_name) ||
         (!options.included.empty() && std::ranges::none_of(options.included, is_in_name));
}

// Halves that were imported with different types or column orders can agree once they are
// converted.
bool agree_once_decoded(const Recipe& recipe, const ModelData& source, const Tensor& gate,
                        const Tensor& up) {
  const TypeChoice choice = choose_type(recipe, source, up);
  const bool must_fuse = recipe.engine == Engine::kLlamaCpp;  // Then both take the type of `up`.
  const bool is_copied =
      choice.rule != nullptr && choice.rule->format() == nullptr && choice.format == up.format;
  return (gate.format->is_coded() || up.format->is_coded()) && !is_copied &&
         !choice.format->is_grouped() &&
         (choose_type(recipe, source, gate).format == choice.format || must_fuse);
}

// The field of a flag that gives a type to some tensors. Null for any other flag.
std::string* type_option(QuantizeOptions& options, std::string_view flag) {
  if (flag == "--output-tensor-type") return &options.output_type;
  if (flag == "--token-embedding-type") return &options.embedding_type;
  for (size_t role = 0; role < kRoles; ++role) {
    if (role_flag(static_cast<Role>(role)) == flag) return &options.role_types[role];
  }
  return nullptr;
}

// A pasted command's types hold where the options name none. Its other words are only reported.
void follow_command(const PastedRecipe& pasted, QuantizeOptions& options, Monitor& monitor) {
  const bool is_guided = !options.imatrix.empty() || !options.calibration.file.empty();
  for (const auto& [flag, value] : pasted.flags) {
    if (std::string* type = type_option(options, flag)) {
      // Clang 14 cannot capture a structured binding as it is.
      if (type->empty())
        *type = concerning(flag, [&name = value] { return target_named(name).name; });
    } else if (flag != "--ignore-imatrix-rules" && (flag != "--imatrix" || !is_guided)) {
      monitor.warn(concat("the ", flag, " of the recipe's command is not taken over"));
    }
  }
  if (!pasted.preset.empty() && pasted.preset != preset_named(options.type).name) {
    monitor.warn(concat("the recipe's command has the TYPE ", pasted.preset, ", but ", options.type,
                        " is used"));
  }
}

}  // namespace

Recipe parse_recipe(QuantizeOptions options, Monitor& monitor) {
  std::vector<std::string> rule_texts = options.rules;
  rule_texts.insert(rule_texts.end(), options.tensor_types.begin(), options.tensor_types.end());
  const size_t first_file = rule_texts.size();
  for (const std::string& path : options.rule_files) {
    rule_texts.push_back(read_text(path));
    concerning(path, [&] { refuse_placeholder(rule_texts.back()); });
  }
  // Returns whether the text says anything.
  const auto add_rules = [&](const std::string& text, Recipe& recipe) {
    const PastedRecipe pasted = read_pasted(text);
    follow_command(pasted, options, monitor);
    const std::vector<Rule> rules = parse_rules(pasted.rules);
    std::ranges::copy(rules, std::back_inserter(recipe.rules));
    return !rules.empty() || !pasted.flags.empty();
  };
  bool has_types = options.has_budget() || options.pad_feed_forward || !rule_texts.empty();
  const auto type = [&](const std::string& name) {
    has_types |= !name.empty();
    return name.empty() ? nullptr : &target_named(name);
  };
  return as_usage([&] {
    Recipe recipe{.preset = options.repack ? Preset{} : preset_named(options.type),
                  .pure = options.pure,
                  .allow_requantize = options.allow_requantize,
                  .leave_output = options.leave_output,
                  .guided = !options.imatrix.empty() || !options.calibration.file.empty(),
                  .engine = options.engine == "llama.cpp" ? Engine::kLlamaCpp : Engine::kIk};
    for (size_t i = 0; i < first_file; ++i) add_rules(rule_texts[i], recipe);
    for (size_t i = first_file; i < rule_texts.size(); ++i) {
      const std::string& path = options.rule_files[i - first_file];
      if (!concerning(path, [&] { return add_rules(rule_texts[i], recipe); }))
        monitor.warn(path + " holds no rules");
    }
    recipe.output_type = type(options.output_type);
    recipe.embedding_type = type(options.embedding_type);
    std::ranges::transform(options.role_types, recipe.role_types.begin(), type);
    if (recipe.preset.format == nullptr && has_types)
      fail(options.repack ? "--repack changes only layouts" : "COPY changes no types",
           ", so it takes no type options");
    return recipe;
  });
}

std::string recipe_words(const Recipe& recipe, const QuantizeOptions& options) {
  std::vector<std::string> words = {"--engine", recipe.engine == Engine::kIk ? "ik" : "llama.cpp"};
  const auto add = [&](std::string_view flag, std::string_view value) {
    words.insert(words.end(), {std::string(flag), std::string(value)});
  };
  const auto add_type = [&](std::string_view flag, const Format* format) {
    if (format != nullptr) add(flag, format->name);
  };
  if (recipe.pure) words.emplace_back("--pure");
  if (recipe.leave_output) words.emplace_back("--leave-output-tensor");
  if (recipe.allow_requantize) words.emplace_back("--allow-requantize");
  if (options.pad_feed_forward) words.emplace_back("--pad-feed-forward");
  add_type("--output-tensor-type", recipe.output_type);
  add_type("--token-embedding-type", recipe.embedding_type);
  for (size_t role = 0; role < kRoles; ++role)
    add_type(role_flag(static_cast<Role>(role)), recipe.role_types[role]);
  std::string rules;
  for (const Rule& rule : recipe.rules) rules += concat(rules.empty() ? "" : ",", rule.text());
  if (!rules.empty()) add("--custom-q", rules);
  if (options.target_bits > 0) add("--target-bpw", fmt::format("{}", options.target_bits));
  if (options.target_bytes > 0) add("--target-size", fmt::format("{:.0f}", options.target_bytes));
  words.emplace_back(recipe.preset.format == nullptr ? "COPY" : recipe.preset.name);
  return as_shell_words(words);
}

ModelData with_gates_fused(ModelData source, const Recipe& recipe) {
  if (!wants_fused_gates(source)) return source;
  ModelData decoded;
  decoded.metadata = source.metadata;
  decoded.files = source.files;
  for (const Tensor& tensor : source.tensors()) {
    const std::string layer = tensor.name.substr(0, tensor.name.find(".ffn_"));
    const Tensor* gate = source.find(layer + ".ffn_gate.weight");
    const Tensor* up = source.find(layer + ".ffn_up.weight");
    const bool is_half = gate != nullptr && up != nullptr && (&tensor == gate || &tensor == up);
    decoded.add(is_half && agree_once_decoded(recipe, source, *gate, *up) ? as_floats(tensor)
                                                                          : tensor);
  }
  return recipe.preset.format == nullptr ? std::move(source) : fuse_gates(decoded);
}

Imatrix load_imatrix(const QuantizeOptions& options, const ModelData& source, Monitor& monitor) {
  Imatrix imatrix = read_imatrix(options.imatrix);
  concerning(options.imatrix, [&] {
    std::erase_if(imatrix.entries,
                  [&](const auto& entry) { return is_left_out(options, entry.first); });
    // Tied embeddings are multiplied under another name.
    if (source.find("output.weight") == nullptr && imatrix.entries.contains("output.weight")) {
      auto entry = imatrix.entries.extract("output.weight");
      entry.key() = "token_embd.weight";
      imatrix.entries.insert(std::move(entry));
    }
    const auto covered = std::ranges::count_if(source.tensors(), [&](const Tensor& tensor) {
      return !imatrix.importance(tensor).empty();
    });
    if (covered == 0)
      fail("none of its ", imatrix.entries.size(), " entries is for a tensor of this model");
  });
  for (const auto& [name, entry] : imatrix.entries) {
    if (entry.counts == std::vector<double>{0})
      monitor.warn(name + " saw no token, so its columns count equally");
  }
  report_coverage(imatrix.coverage(), monitor);
  return imatrix;
}

void apply_imatrix(const Imatrix& imatrix, const QuantizeOptions& options,
                   Quantization& quantization) {
  for (Conversion& each : quantization.conversions()) {
    if (!is_left_out(options, each.source.name))
      each.guidance.importance = imatrix.importance(each.source);
  }
  if (options.hide_imatrix) return;
  Metadata& keys = quantization.metadata();
  keys.set("quantize.imatrix.file", Value::text(printable(options.imatrix)));
  if (!imatrix.datasets.empty())
    keys.set("quantize.imatrix.dataset", Value::text(printable(imatrix.datasets[0])));
  keys.set("quantize.imatrix.entries_count",
           Value::integer(ValueType::kI32, std::ssize(imatrix.entries)));
  keys.set("quantize.imatrix.chunks_count", Value::integer(ValueType::kI32, imatrix.chunks));
}

Chunks load_calibration_text(const QuantizeOptions& options, const ModelData& source,
                             Monitor& monitor) {
  const Hyperparameters shape = Hyperparameters::read(source.metadata);
  const Tokenizer tokenizer(source.metadata);
  const int64_t context =
      options.context > 0 ? options.context : std::min(kCalibrationContext, shape.context);
  const Graph graph = build_model_graph(source, context);
  const BatchCheck check(graph, {1, 1, context});  // Refuses a model that cannot run such chunks.
  const int64_t wanted =
      options.chunks == 0 ? ceil_div(kCalibrationTokens, context) : options.chunks;
  Chunks text{context,
              TextInput(options.calibration, monitor).tokens(source, tokenizer, context, wanted)};
  const int64_t chunks = wanted < 0 ? text.count() : std::min(wanted, text.count());
  const int64_t tokens = chunks * text.context;
  if (tokens < kLeastCalibrationTokens) {
    fail("calibration needs ", kLeastCalibrationTokens, " tokens, but would have ", tokens, ": ",
         chunks, " chunks of ", context, " from ", options.calibration.file);
  }
  int64_t widest = 0;
  for (const Node& node : graph.nodes()) {
    if (const Tensor* matrix = weights_of(node.op); matrix != nullptr && !node.inputs.empty())
      widest = std::max(widest, matrix->columns());
  }
  if (const int64_t enough = std::max(kCalibrationTokens, 4 * widest); tokens < enough) {
    monitor.warn(concat(tokens, " tokens are thin calibration for rows of ", widest, "; ", enough,
                        " or more do better"));
  }
  text.tokens.resize(tokens);
  text.start_each_with(tokenizer.added_bos());
  return text;
}

}  // namespace tileq
