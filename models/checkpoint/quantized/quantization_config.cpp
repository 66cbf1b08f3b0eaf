#include "models/checkpoint/quantized/quantization_config.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/letters.h"
#include "base/placeholder.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;
using Scheme = QuantizationConfig::Scheme;
using Zeros = QuantizationConfig::Zeros;

struct Label {
  std::string key;
  std::string value;

  std::string text() const { return concat("'", key, "' is '", value, "'"); }
};

// Under the first of the keys that is set, in lower case.
Label label(const Json& settings, std::initializer_list<const char*> keys, const char* fallback) {
  for (const char* key : keys) {
    if (member(settings, key).is_null()) continue;
    return {key, to_lower(required<std::string>(settings, key))};
  }
  return {*keys.begin(), fallback};
}

void expect_label(const Label& given, std::initializer_list<std::string_view> known) {
  if (given.value.find("marlin") != std::string::npos) refuse_marlin(given.text());
  if (std::ranges::find(known, given.value) == known.end()) {
    fail(given.text(), ", a layout that tileq does not read; use a '", *known.begin(),
         "' checkpoint of the model, or its 16-bit original");
  }
}

void refuse_if_set(const Json& settings, const char* key, const char* meaning) {
  if (!member(settings, key).empty() && member(settings, key) != false) {
    fail("'", key, "' is set, but tileq cannot ", meaning, "; use a checkpoint without it");
  }
}

void note_group_size(const Json& settings, QuantizationConfig& config) {
  for (const char* key : {"group_size", "q_group_size"}) {
    if (!member(settings, key).is_null())
      config.group_sizes.insert(required<int64_t>(settings, key));
  }
}

bool was_made_by(const Json& settings, std::string_view producer) {
  const Json& makers = member(member(settings, "meta"), "quantizer");
  return std::ranges::any_of(makers, [&](const Json& maker) {
    return maker.is_string() && maker.get<std::string>().starts_with(producer);
  });
}

void parse_gptq(const Json& settings, QuantizationConfig& config) {
  if (value_or(settings, "is_marlin_format", false)) refuse_marlin("'is_marlin_format' is true");
  const Label format = label(settings, {"format", "checkpoint_format"}, "gptq");
  expect_label(format, {"gptq", "gptq_v2"});
  config.scheme = Scheme::kGptq;
  config.act_order =
      value_or(settings, "desc_act", false) && !value_or(settings, "static_groups", false);
  if (format.value == "gptq_v2") return;
  config.keeps_low_zeros = was_made_by(settings, "gptqmodel");
  const bool borrows = config.keeps_low_zeros || settings.contains("autoround_version");
  config.zeros = borrows ? Zeros::kLessOneWords : Zeros::kLessOne;
}

void parse_auto_round(const Json& settings, QuantizationConfig& config) {
  const Label format = label(settings, {"packing_format", "backend"}, "auto_round:auto_gptq");
  static const std::map<std::string_view, std::pair<Scheme, Zeros>> kLayouts = {
      {"auto", {Scheme::kGptq, Zeros::kLessOneWords}},
      {"auto_round:auto_gptq", {Scheme::kGptq, Zeros::kLessOneWords}},
      {"auto_round:gptq", {Scheme::kGptq, Zeros::kLessOneWords}},
      {"auto_round:gptq:exllamav2", {Scheme::kGptq, Zeros::kLessOneWords}},
      {"auto_round", {Scheme::kGptq, Zeros::kAsTheyAre}},
      {"auto_round:exllamav2", {Scheme::kGptq, Zeros::kAsTheyAre}},
      {"auto_round:gptqmodel", {Scheme::kGptq, Zeros::kAsTheyAre}},
      {"auto_round:auto_awq", {Scheme::kAwq, Zeros::kAsTheyAre}},
      {"auto_round:awq", {Scheme::kAwq, Zeros::kAsTheyAre}}};
  if (!kLayouts.contains(format.value)) expect_label(format, {"auto_round:auto_gptq"});
  expect_label(label(settings, {"data_type"}, "int"), {"int"});
  std::tie(config.scheme, config.zeros) = kLayouts.at(format.value);
}

void note_block_shape(const Json& settings, const char* key, QuantizationConfig& config) {
  if (member(settings, key).is_null()) return;
  const auto sizes = required<std::vector<int64_t>>(settings, key);
  if (sizes.size() != 2 || std::ranges::min(sizes) < 1)
    fail("'", key, "' must be two positive sizes");
  config.block_shapes.insert({sizes[0], sizes[1]});
}

// The tensors say which FP8 it is, and how their scales are stored.
void parse_fp8(const Json& settings, QuantizationConfig& config) {
  config.scheme = Scheme::kFp8;
  note_block_shape(settings, "weight_block_size", config);
  if (!settings.contains("weight_block_size")) config.block_shapes.insert({128, 128});
}

bool has_fp8_weights(const Json& group) {
  const Json& weights = member(group, "weights");
  return member(weights, "type") == "float" && value_or<int64_t>(weights, "num_bits", 8) == 8;
}

void parse_float_quantized(const Json& groups, QuantizationConfig& config) {
  config.scheme = Scheme::kFp8;
  for (const Json& group : groups) {
    const Json& weights = member(group, "weights");
    if (!value_or(weights, "symmetric", true))
      fail("'symmetric' is false, but tileq reads FP8 only without zero points");
    note_block_shape(weights, "block_structure", config);
    if (const auto size = value_or<int64_t>(weights, "group_size", 0); size > 0)
      config.block_shapes.insert({1, size});
  }
}

void parse_compressed_tensors(const Json& settings, QuantizationConfig& config) {
  const Label format = label(settings, {"format"}, "");
  const Json& groups = member(settings, "config_groups");
  const bool is_fp8 = is_listed("float-quantized naive-quantized", format.value) &&
                      !groups.empty() && std::ranges::all_of(groups, has_fp8_weights);
  if (!is_fp8) concerning("compressed-tensors", [&] { expect_label(format, {"pack-quantized"}); });
  refuse_if_set(settings, "transform_config", "rotate activations");
  refuse_if_set(settings, "kv_cache_scheme", "round the KV cache as it says");
  if (is_fp8) return parse_float_quantized(groups, config);
  config.scheme = Scheme::kPackQuantized;
  config.asymmetric = config.act_order = !groups.empty();
  for (const Json& group : groups) {
    const Json& weights = member(group, "weights");
    expect_label(label(weights, {"type"}, "int"), {"int"});
    const Label strategy = label(weights, {"strategy"}, "group");
    if (strategy.value != "group" && strategy.value != "channel") {
      refuse_scale_strategy(strategy.text(), strategy.value);
    }
    config.asymmetric &= !value_or(weights, "symmetric", true);
    config.act_order &=
        member(weights, "actorder") == "group" || member(weights, "actorder") == true;
    refuse_if_set(group, "input_activations", "round activations as it says");
    note_group_size(weights, config);
  }
}

void parse(const Json& settings, QuantizationConfig& config) {
  if (value_or(settings, "load_in_8bit", false)) refuse_llm_int8("'load_in_8bit' is true");
  for (const char* key : {"rotation", "rotation_config", "spinquant_config"}) {
    refuse_if_set(settings, key, "rotate activations");
  }
  if (value_or<int64_t>(settings, "act_bits", 16) < 16) {
    refuse_if_set(settings, "act_bits", "round activations as it says");
  }
  const Label method = label(settings, {"quant_method", "method"},
                             settings.contains("load_in_4bit") ? "bitsandbytes" : "gptq");
  if (method.value == "gptq") {
    parse_gptq(settings, config);
  } else if (method.value == "awq") {
    expect_label(label(settings, {"version", "format", "checkpoint_format"}, "gemm"), {"gemm"});
    config.scheme = Scheme::kAwq;
  } else if (method.value.ends_with("auto-round")) {
    parse_auto_round(settings, config);
  } else if (method.value == "compressed-tensors") {
    parse_compressed_tensors(settings, config);
  } else if (method.value == "fp8" || method.value == "fbgemm_fp8") {
    parse_fp8(settings, config);
  } else if (method.value == "mxfp4") {
    config.scheme = Scheme::kMxfp4;
  } else {
    expect_label(method, {"gptq", "bitsandbytes"});
  }
  config.symmetric = value_or(settings, "sym", true);
  note_group_size(settings, config);
  for (const char* key : {"dynamic", "extra_config"}) {
    for (const Json& overrides : member(settings, key)) {
      note_group_size(overrides, config);
      config.symmetric &= value_or(overrides, "sym", true);
      config.act_order &= value_or(overrides, "desc_act", true);
    }
  }
}

}  // namespace

QuantizationConfig read_quantization_config(const fs::path& folder, const Json& config) {
  QuantizationConfig result;
  if (member(config, "quantization").contains("bits")) {
    refuse_mlx((folder / "config.json").string() + ": 'quantization' is set");
  }
  if (const fs::path path = folder / "hadamard_packing.json"; is_present(path)) {
    fail(path.string(), ": tileq cannot rotate activations; use a checkpoint without it");
  }
  Json settings = member(config, "quantization_config");
  if (settings.is_null()) settings = member(member(config, "text_config"), "quantization_config");
  // The key of compressed-tensors before 0.7.
  if (settings.is_null()) settings = member(config, "compression_config");
  fs::path source = folder / "config.json";
  if (!settings.is_null() && !settings.is_object()) {
    fail(source.string(), ": 'quantization_config' is not an object");
  }
  // The producers trust their own files first.
  for (const char* name : {"quant_config.json", "quantize_config.json"}) {
    if (!is_present(folder / name)) continue;
    source = result.files.emplace_back(folder / name);
    const Json own = read_json(source);
    if (own.contains("checkpoint_format") && settings.is_object()) settings.erase("format");
    settings.update(own);
    if (own.contains("zero_point")) settings.emplace("quant_method", "awq");
  }
  if (!settings.empty()) concerning_json(source, [&] { parse(settings, result); });
  return result;
}

void refuse_marlin(const std::string& subject) {
  fail(subject,
       ": the weights are serialized for Marlin, which tileq does not read; use the GPTQ "
       "checkpoint that they were made from");
}

void refuse_llm_int8(const std::string& subject) {
  fail(subject,
       ": the weights are bitsandbytes' LLM.int8, which tileq does not read; use a 4-bit "
       "checkpoint, or quantize the 16-bit original to Q8_0");
}

void refuse_mlx(const std::string& subject) {
  fail(subject,
       ": the weights are in MLX's format, which tileq does not read; use the 16-bit original");
}

void refuse_scale_strategy(const std::string& subject, const std::string& strategy) {
  fail(subject, ": the weights are compressed-tensors with per-", strategy,
       " scales, which tileq does not read; use a checkpoint with scales by group or channel, or "
       "the 16-bit original");
}

}  // namespace tileq
