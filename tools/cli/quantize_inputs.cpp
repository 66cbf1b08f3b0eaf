#include "tools/cli/quantize_inputs.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/placeholder.h"
#include "models/architecture.h"
#include "models/text/text.h"
#include "models/tokenizer/tokenizer.h"
#include "tools/cli/common.h"
#include "tools/cli/text_input.h"

namespace tileq::cli {
namespace {

constexpr int64_t kCalibrationContext = 512;
constexpr int64_t kCalibrationTokens = 64000;
constexpr int64_t kLeastCalibrationTokens = 16000;

bool is_left_out(const QuantizeArguments& arguments, const std::string& name) {
  const auto is_in_name = [&](const std::string& part) {
    return name.find(part) != std::string::npos;
  };
  return std::ranges::any_of(arguments.excluded, is_in_name) ||
         (!arguments.included.empty() && std::ranges::none_of(arguments.included, is_in_name));
}

bool has_dead_group(std::span<const float> importance, size_t size) {
  for (size_t first = 0; first + size <= importance.size(); first += size) {
    if (std::ranges::max(importance.subspan(first, size)) == 0) return true;
  }
  return false;
}

std::vector<Rule> rules_in_file(const std::string& path, const std::string& text) {
  std::vector<Rule> rules = concerning(path, [&] { return parse_rules(text); });
  if (rules.empty()) log("warning: {} holds no rules", path);
  return rules;
}

}  // namespace

Recipe parse_recipe(const QuantizeArguments& arguments) {
  std::vector<std::string> rule_texts = arguments.rules;
  rule_texts.insert(rule_texts.end(), arguments.tensor_types.begin(), arguments.tensor_types.end());
  const size_t first_file = rule_texts.size();
  for (const std::string& path : arguments.rule_files) {
    rule_texts.push_back(read_text(path));
    concerning(path, [&] { refuse_placeholder(rule_texts.back()); });
  }
  bool has_types = arguments.target_bits > 0 || arguments.target_bytes > 0 || !rule_texts.empty();
  const auto type = [&](const std::string& name) {
    has_types |= !name.empty();
    return name.empty() ? nullptr : &target_named(name);
  };
  return as_usage([&] {
    Recipe recipe{.preset = preset_named(arguments.type),
                  .pure = arguments.pure,
                  .output_type = type(arguments.output_type),
                  .embedding_type = type(arguments.embedding_type),
                  .allow_requantize = arguments.allow_requantize,
                  .leave_output = arguments.leave_output,
                  .guided = !arguments.imatrix.empty() || !arguments.file.empty(),
                  .engine = arguments.engine == "llama.cpp" ? Engine::kLlamaCpp : Engine::kIk};
    std::ranges::transform(arguments.role_types, recipe.role_types.begin(), type);
    for (size_t i = 0; i < rule_texts.size(); ++i) {
      std::vector<Rule> rules =
          i < first_file ? parse_rules(rule_texts[i])
                         : rules_in_file(arguments.rule_files[i - first_file], rule_texts[i]);
      std::ranges::move(rules, std::back_inserter(recipe.rules));
    }
    if (recipe.preset.format == nullptr && has_types)
      fail("COPY changes no types, so it takes no type options");
    return recipe;
  });
}

Imatrix load_imatrix(const QuantizeArguments& arguments, const ModelData& source) {
  Imatrix imatrix = read_imatrix(arguments.imatrix);
  concerning(arguments.imatrix, [&] {
    std::erase_if(imatrix.entries,
                  [&](const auto& entry) { return is_left_out(arguments, entry.first); });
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
      log("warning: {} saw no token, so its columns count equally", name);
  }
  log_experts(imatrix.coverage());
  return imatrix;
}

void apply_imatrix(const Imatrix& imatrix, const QuantizeArguments& arguments,
                   Quantization& quantization) {
  for (Conversion& each : quantization.conversions()) {
    if (!is_left_out(arguments, each.source.name))
      each.guidance.importance = imatrix.importance(each.source);
  }
  if (arguments.hide_imatrix) return;
  Metadata& keys = quantization.metadata();
  keys.set("quantize.imatrix.file", Value::text(printable(arguments.imatrix)));
  if (!imatrix.datasets.empty())
    keys.set("quantize.imatrix.dataset", Value::text(printable(imatrix.datasets[0])));
  keys.set("quantize.imatrix.entries_count",
           Value::integer(ValueType::kI32, std::ssize(imatrix.entries)));
  keys.set("quantize.imatrix.chunks_count", Value::integer(ValueType::kI32, imatrix.chunks));
}

void log_coverage(const Quantization& quantization) {
  std::vector<std::string> missing;
  std::vector<std::string> dead;
  for (const Conversion& each : quantization.conversions()) {
    if (!each.is_fitted()) continue;
    const std::vector<float>& importance = each.guidance.importance;
    if (importance.empty() && each.source.name.starts_with("blk."))
      missing.push_back(each.source.name);
    if (has_dead_group(importance, each.type.format->coding.group_weights()))
      dead.push_back(each.source.name);
  }
  if (!missing.empty())
    log("warning: the imatrix has no entry for {}, whose columns count equally",
        first_and_more(missing));
  if (!dead.empty())
    log("warning: the importance is 0 over whole groups of {}, which are fitted unweighted",
        first_and_more(dead));
}

Chunks load_calibration_text(const QuantizeArguments& arguments, const ModelData& source) {
  const Hyperparameters shape = Hyperparameters::read(source.metadata);
  const Tokenizer tokenizer(source.metadata);
  const int64_t context =
      arguments.context > 0 ? arguments.context : std::min(kCalibrationContext, shape.context);
  // Refuses a model that cannot run such chunks.
  const BatchCheck check(build_model_graph(source, context), {1, 1, context});
  const int64_t wanted =
      arguments.chunks == 0 ? ceil_div(kCalibrationTokens, context) : arguments.chunks;
  Chunks text{context, TextInput(arguments).tokens(tokenizer, context, wanted)};
  const int64_t chunks = wanted < 0 ? text.count() : std::min(wanted, text.count());
  const int64_t tokens = chunks * text.context;
  if (tokens < kLeastCalibrationTokens) {
    fail("calibration needs ", kLeastCalibrationTokens, " tokens, but would have ", tokens, ": ",
         chunks, " chunks of ", context, " from ", arguments.file);
  }
  const int64_t widest = std::max({shape.feed_forward, shape.width, shape.heads * shape.head_size});
  if (const int64_t enough = std::max(kCalibrationTokens, 4 * widest); tokens < enough) {
    log("warning: {} tokens are thin calibration for rows of {}; {} or more do better", tokens,
        widest, enough);
  }
  text.tokens.resize(tokens);
  text.start_each_with(tokenizer.added_bos());
  return text;
}

}  // namespace tileq::cli
