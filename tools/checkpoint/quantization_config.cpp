#include "tools/checkpoint/quantization_config.h"

#include <algorithm>
#include <cctype>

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
    auto value = required<std::string>(settings, key);
    for (char& letter : value)
      letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
    return {key, value};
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
  if (format.value == "gptq_v2") return;
  const bool borrows = was_made_by(settings, "gptqmodel") || was_made_by(settings, "auto") ||
                       settings.contains("autoround_version");
  config.zeros = borrows ? Zeros::kLessOneWords : Zeros::kLessOne;
}

void parse_auto_round(const Json& settings, QuantizationConfig& config) {
  const Label format = label(settings, {"packing_format", "backend"}, "auto_round:auto_gptq");
  expect_label(format, {"auto_round:auto_gptq", "auto_round:auto_awq", "auto_round:gptqmodel",
                        "auto_round", "auto_round:exllamav2"});
  expect_label(label(settings, {"data_type"}, "int"), {"int"});
  config.scheme = format.value.ends_with("awq") ? Scheme::kAwq : Scheme::kGptq;
  if (format.value.ends_with("auto_gptq")) config.zeros = Zeros::kLessOneWords;
}

void parse_compressed_tensors(const Json& settings, QuantizationConfig& config) {
  expect_label(label(settings, {"format"}, ""), {"pack-quantized"});
  refuse_if_set(settings, "transform_config", "rotate activations");
  config.scheme = Scheme::kPackQuantized;
  for (const Json& group : member(settings, "config_groups")) {
    expect_label(label(member(group, "weights"), {"type"}, "int"), {"int"});
    refuse_if_set(group, "input_activations", "round activations as it says");
    note_group_size(member(group, "weights"), config);
  }
}

void parse(const Json& settings, QuantizationConfig& config) {
  if (value_or(settings, "load_in_8bit", false)) refuse_llm_int8("'load_in_8bit' is true");
  refuse_if_set(settings, "rotation", "rotate activations");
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
  } else {
    expect_label(method, {"gptq", "bitsandbytes"});
  }
  config.symmetric = value_or(settings, "sym", true) && member(settings, "dynamic").empty();
  note_group_size(settings, config);
  for (const char* key : {"dynamic", "extra_config"}) {
    for (const Json& overrides : member(settings, key)) note_group_size(overrides, config);
  }
}

}  // namespace

QuantizationConfig read_quantization_config(const fs::path& folder, const Json& config) {
  QuantizationConfig result;
  Json settings = member(config, "quantization_config");
  fs::path source = folder / "config.json";
  if (!settings.is_null() && !settings.is_object()) {
    fail(source.string(), ": 'quantization_config' is not an object");
  }
  // The producers trust their own files first.
  for (const char* name : {"quant_config.json", "quantize_config.json"}) {
    if (!fs::exists(folder / name)) continue;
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

}  // namespace tileq
