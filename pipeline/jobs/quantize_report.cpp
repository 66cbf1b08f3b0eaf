#include "pipeline/jobs/quantize_report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "ggml/gguf.h"
#include "models/engines.h"
#include "models/text/text.h"
#include "pipeline/quantize/lossless.h"

namespace tileq {
namespace {

void log_fallbacks(const Quantization& quantization, Monitor& monitor) {
  std::map<std::string, std::vector<std::string>> names_by_cause;
  for (const Conversion& each : quantization.conversions()) {
    if (each.type.replaced != nullptr) {
      names_by_cause[fmt::format("llama.cpp lacks {}, so {} is used", each.type.replaced->name,
                                 each.type.wanted->name)]
          .push_back(each.source.name);
    }
    if (each.type.format == each.type.wanted) continue;
    std::string cause = each.type.obstacle;
    if (cause.empty()) {
      cause = fmt::format("rows of {} are not whole {} blocks of {}", each.source.columns(),
                          each.type.wanted->name, each.type.wanted->block_weights);
    }
    names_by_cause[concat(cause, ", so ", each.type.format->name, " is used")].push_back(
        each.source.name);
  }
  for (const auto& [cause, names] : names_by_cause) {
    monitor.log(concat("fallback: ", cause, " for ", first_and_more(names)));
  }
}

void offer_padding(const Quantization& quantization, const ModelData& source, Monitor& monitor) {
  const auto would_gain = [&](const Conversion& each) {
    const Tensor& tensor = each.source;
    return each.type.format != each.type.wanted && tensor.columns() > kSpanWeights &&
           role_of(source, tensor) == Role::kDown;
  };
  if (std::ranges::any_of(quantization.conversions(), would_gain) && can_run(source))
    monitor.log("--pad-feed-forward would spare the ffn_down matrices their fallback");
}

bool has_dead_group(std::span<const float> importance, size_t size) {
  for (size_t first = 0; first + size <= importance.size(); first += size) {
    if (std::ranges::max(importance.subspan(first, size)) == 0) return true;
  }
  return false;
}

PlannedTensor planned(const Conversion& conversion, const Tensor& result) {
  const TypeChoice& type = conversion.type;
  const std::string fallback =
      type.format == type.wanted ? "" : concat(", falling back from ", type.wanted->name);
  return {static_cast<const ErrorSums&>(conversion),
          result.name,
          result.shape,
          result.weights(),
          conversion.source.format,
          result.format,
          type.reason + fallback,
          conversion.source.bytes(),
          result.bytes()};
}

}  // namespace

void report_plan(const Quantization& quantization, const Recipe& recipe, const ModelData& source,
                 Monitor& monitor) {
  for (const std::string& sentence : idle_settings(recipe, source)) monitor.warn(sentence);
  const Preset& preset = recipe.preset;
  if (const Format* namesake = find_format(preset.name); namesake && namesake != preset.format) {
    monitor.log(
        fmt::format("the preset {0} holds {1} tensors, as in llama.cpp; a rule's {0} is the type",
                    preset.name, preset.format->name));
  }
  log_fallbacks(quantization, monitor);
  offer_padding(quantization, source, monitor);
  report_published(quantization, monitor);
  bool is_redone = false;
  bool is_coarse = false;
  bool is_unscaled = false;
  std::set<std::string_view> foreign;
  for (const Conversion& each : quantization.conversions()) {
    const Format& format = *each.type.format;
    is_redone |= each.source.format->is_quantized() && each.source.published_as.empty() &&
                 !each.is_lossless();
    is_coarse |= each.is_fitted() && format.coding.code_bits_per_weight() <= 2.5;
    is_unscaled |= format.element == Element::kFloat8 && each.source.format != &format;
    if (!reads(Engine::kLlamaCpp, format)) foreign.insert(format.name);
  }
  if (is_redone) monitor.warn("the source is already quantized, and its error carries over");
  if (is_coarse && !recipe.guided)
    monitor.warn("1-bit and 2-bit types need --imatrix or --calibration to be of any use");
  if (is_unscaled)
    monitor.warn("F8_E4M3 has no scales, so it loses small weights; Q8_0 errs far less");
  if (!foreign.empty() && recipe.preset.format != nullptr &&
      recipe.preset.format->is_in_llama_cpp()) {
    monitor.warn(fmt::format(
        "some tensors are {}, which llama.cpp does not read; --engine llama.cpp keeps to "
        "its types",
        fmt::join(foreign, ", ")));
  }
}

void report_gaps(const Quantization& quantization, Monitor& monitor) {
  std::vector<std::string> missing;
  std::vector<std::string> dead;
  for (const Conversion& each : quantization.conversions()) {
    if (!each.is_fitted() ||
        is_in_prediction_layer(quantization.result().metadata, each.source.name))
      continue;
    const std::vector<float>& importance = each.guidance.importance;
    if (importance.empty() && each.source.name.starts_with("blk."))
      missing.push_back(each.source.name);
    if (has_dead_group(importance, each.type.format->coding.group_weights()))
      dead.push_back(each.source.name);
  }
  if (!missing.empty())
    monitor.warn(fmt::format("the imatrix has no entry for {}, whose columns count equally",
                             first_and_more(missing)));
  if (!dead.empty())
    monitor.warn(
        fmt::format("the importance is 0 over whole groups of {}, which are fitted unweighted",
                    first_and_more(dead)));
}

void report_shards(const Quantization& quantization, const Shards& shards,
                   const QuantizeOptions& options, Monitor& monitor) {
  if (shards.empty() && names_a_shard(options.output)) {
    monitor.warn(options.output +
                 " is named as a shard, but will hold the whole model; --keep-split writes shards");
  }
  if (options.split.shard_bytes == 0) return;
  const ModelData& result = quantization.result();
  const GgufWriter layout(result, shards);
  const auto largest = std::ranges::max(layout.files(), {}, &GgufWriter::File::bytes);
  if (static_cast<double>(largest.bytes) <= options.split.shard_bytes) return;
  monitor.warn(concat("a shard has ", largest.bytes, " bytes, above --split-max-size, since ",
                      largest.count == 0 ? "the keys" : result.tensors()[largest.first].name,
                      " cannot be split"));
}

std::vector<std::string> engines_for(const ModelData& model, bool is_known) {
  std::vector<std::string> names;
  for (const Engine engine : {Engine::kLlamaCpp, Engine::kIk}) {
    if (runs_in(engine, model)) names.emplace_back(engine_name(engine));
  }
  const auto is_foreign = [](const Tensor& tensor) { return tensor.format->is_foreign; };
  if (is_known && std::ranges::none_of(model.tensors(), is_foreign)) names.emplace_back("tileq");
  return names;
}

QuantizeResult summarize(const Quantization& quantization, const ModelData& source,
                         const Shards& shards, const std::string& output) {
  const ModelData& model = quantization.result();
  QuantizeResult result;
  for (const auto& path : shard_paths(output, shards)) result.files.push_back(path);
  result.is_split = !shards.empty();
  result.file_bytes = GgufWriter(model, shards).total_bytes();
  result.bits_per_weight = bits_per_weight(model.bytes(), model.weights());
  for (size_t i = 0; i < model.tensors().size(); ++i)
    result.tensors.push_back(planned(quantization.conversions()[i], model.tensors()[i]));
  result.is_known = can_run(source);
  result.engines = engines_for(model, result.is_known);
  return result;
}

double relative_error(const ErrorSums& sums) {
  return sums.squared_error == 0 ? 0 : std::sqrt(sums.squared_error / sums.squared_weights);
}

}  // namespace tileq
