#include "models/mix.h"

#include <charconv>

#include "base/letters.h"
#include "models/conventions.h"
#include "quants/foreign.h"

namespace tileq {
namespace {

struct NamedPreset {
  const char* name;
  std::string_view base;
  uint32_t file_type;
  const char* alias = "";
};

// The other presets are named after their types.
constexpr NamedPreset kPresets[] = {
    {"Q2_K", "Q2_K", 10},           {"Q2_K_S", "Q2_K", 21}, {"Q3_K_S", "Q3_K", 11},
    {"Q3_K_M", "Q3_K", 12, "Q3_K"}, {"Q3_K_L", "Q3_K", 13}, {"Q4_K_S", "Q4_K", 14},
    {"Q4_K_M", "Q4_K", 15, "Q4_K"}, {"Q5_K_S", "Q5_K", 16}, {"Q5_K_M", "Q5_K", 17, "Q5_K"},
    {"IQ3_KL", "IQ3_K", 146},
};

using enum Role;
using namespace mix;

// The first that applies holds, after the architecture's own.
// clang-format off
constexpr Rule kLlamaCppRules[] = {
    {kOutput, "", kOddRows, "Q8_0"},
    {kOutput, "Q8_0", kAlways, ""},
    {kOutput, "", kAlways, "Q6_K"},

    {kValue, "", kEightExperts, "Q8_0"},
    {kValue, "Q4_K_M Q5_K_M", kFavoured, "Q6_K"},
    {kValue, "Q2_K Q3_K_S Q3_K_M Q4_K_S Q4_K_M", k70B, "Q5_K"},
    {kValue, "Q2_K_S", k70B | kFourToAKey, "Q5_K"},
    {kValue, "Q2_K Q2_K_S", kFourToAKey, "Q4_K"},
    {kValue, "Q2_K", kAlways, "Q3_K"},
    {kValue, "Q3_K_M", kFirstTwo, "Q5_K"},
    {kValue, "Q3_K_M", kAlways, "Q4_K"},
    {kValue, "Q3_K_L", kAlways, "Q5_K"},
    {kValue, "Q4_K_S", kFirstFour, "Q5_K"},
    {kValue, "IQ4_NL IQ4_XS", kFourToAKey, "Q5_K"},

    {kKey, "", kEightExperts, "Q8_0"},

    {kAttentionOutput, "Q2_K Q3_K_S Q3_K_M Q4_K_S Q4_K_M IQ4_NL IQ4_XS", kEightExperts, "Q5_K"},
    {kAttentionOutput, "", kEightExperts, ""},
    {kAttentionOutput, "Q2_K", kAlways, "Q3_K"},
    {kAttentionOutput, "Q3_K_M", kAlways, "Q4_K"},
    {kAttentionOutput, "Q3_K_L", kAlways, "Q5_K"},
};

constexpr Rule kIkRules[] = {
    {kOutput, "", kOddRows, "Q8_0"},
    {kOutput, "IQ2_K IQ3_K", kTied, "IQ4_K"},
    {kOutput, "IQ2_K IQ3_K", kAlways, "Q5_K"},
    {kOutput, "IQ3_KL IQ4_XS IQ4_KS", kTied, "IQ5_K"},
    {kOutput, "IQ6_K Q8_0", kAlways, ""},
    {kOutput, "", kAlways, "Q6_K"},

    {kValue, "", kExperts, "Q8_0"},
    {kValue, "Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M", k70B, "Q5_K"},
    {kValue, "IQ3_K IQ3_KL", k70B, "IQ5_K"},
    {kValue, "", k70B, ""},
    {kValue, "Q2_K Q2_K_S Q3_K_S", kFourToAKey, "Q4_K"},
    {kValue, "Q2_K", kAlways, "Q3_K"},
    {kValue, "Q3_K_M", kFirstTwo, "Q5_K"},
    {kValue, "Q3_K_M", kAlways, "Q4_K"},
    {kValue, "Q3_K_L", kAlways, "Q5_K"},
    {kValue, "Q4_K_M Q5_K_M", kFavoured, "Q6_K"},
    {kValue, "Q4_K_S", kFirstFour, "Q5_K"},
    {kValue, "Q4_K_S Q4_K_M", kFourToAKey, "Q5_K"},
    {kValue, "Q5_K_M", kFourToAKey, "Q6_K"},
    {kValue, "Q5_K_S", kLargeVocabulary, "Q6_K"},
    {kValue, "IQ2_K IQ3_K", kTwoToAKey, "IQ4_K"},
    {kValue, "IQ2_K", kAlways, "IQ3_K"},
    {kValue, "IQ3_KL IQ4_NL IQ4_XS IQ4_KS IQ4_K", kTwoToAKey, "IQ5_K"},
    {kValue, "IQ3_KL", kAlways, "IQ4_K"},
    {kValue, "IQ5_KS IQ5_K", kLargeVocabulary, "IQ6_K"},

    {kKey, "", kExperts, "Q8_0"},

    {kQuery, "Q5_K_S", kLargeVocabulary, "Q4_K"},
    {kQuery, "IQ5_KS", kLargeVocabulary, "IQ4_KS"},
    {kQuery, "IQ5_K", kLargeVocabulary, "IQ4_K"},

    {kAttentionOutput, "Q2_K Q3_K_S Q3_K_M Q4_K_S Q4_K_M", kExperts, "Q5_K"},
    {kAttentionOutput, "IQ2_K IQ3_K IQ3_KL IQ4_NL IQ4_XS IQ4_KS IQ4_K IQ5_KS", kExperts, "Q5_K"},
    {kAttentionOutput, "", kExperts, ""},
    {kAttentionOutput, "Q2_K", kAlways, "Q3_K"},
    {kAttentionOutput, "Q3_K_M", kAlways, "Q4_K"},
    {kAttentionOutput, "Q3_K_L", kAlways, "Q5_K"},
    {kAttentionOutput, "IQ2_K", kAlways, "IQ3_K"},
    {kAttentionOutput, "IQ3_KL", kAlways, "IQ4_KS"},
};

// For both, after the engine's own.
constexpr Rule kFeedForwardRules[] = {
    {kDown, "Q2_K", kAlways, "Q3_K"},
    {kDown, "Q2_K_S", kFirstEighth, "Q4_K"},
    {kDown, "Q3_K_M", kFirstSixteenth, "Q5_K"},
    {kDown, "Q3_K_M", kAlways, "Q4_K"},
    {kDown, "Q3_K_L", kAlways, "Q5_K"},
    {kDown, "Q4_K_S", kFirstEighth, "Q5_K"},
    {kDown, "Q4_K_M Q5_K_M", kFavoured, "Q6_K"},
    {kDown, "IQ4_NL IQ4_XS IQ4_KS", kFirstEighth | kUnguided, "Q5_K"},
    {kDown, "Q4_0", kFirstEighth | kGuided, "Q4_1"},
    {kDown, "Q5_0", kFirstEighth | kGuided, "Q5_1"},
    {kDown, "IQ3_KL", kFavoured, "IQ4_KS"},

    {kGate, "IQ3_KL", kFavoured, "IQ4_KS"},
    {kUp, "IQ3_KL", kFavoured, "IQ4_KS"},
};
// clang-format on

// Some architectures have a value for each layer, and the first stands for them all.
int64_t setting(const Metadata& metadata, const std::string& key, int64_t fallback) {
  const Value* value = metadata.find(key);
  if (value == nullptr) return fallback;
  return concerning("key " + key, [&] {
    if (value->type() != ValueType::kArray) return value->as_integer();
    return value->element_count() == 0 ? fallback : value->elements(1)[0].as_integer();
  });
}

uint32_t facts_of(const ModelData& model, const Tensor& tensor, bool guided) {
  const std::string family = model.metadata.text("general.architecture", "");
  const auto count = [&](const char* key, int64_t fallback = 0) {
    return std::clamp<int64_t>(setting(model.metadata, concat(family, '.', key), fallback), 0,
                               INT32_MAX);
  };
  const int64_t layers = count("block_count");
  const int64_t heads = count("attention.head_count");
  const int64_t sharing = heads / std::max<int64_t>(1, count("attention.head_count_kv", heads));
  const bool is_70b = layers == 80 && sharing > 1;
  const bool is_8b = conventions_of(model.metadata).counts_as_8b(layers, count("embedding_length"));
  const Tensor* embeddings = model.find("token_embd.weight");
  unsigned layer = 0;
  if (const std::string& name = tensor.name; name.starts_with("blk."))
    std::from_chars(name.data() + 4, name.data() + name.size(), layer);
  const int64_t eighth = layers / 8;

  uint32_t facts = guided ? kGuided : kUnguided;
  for (const auto& [fact, holds] :
       {std::pair{kTied, tensor.name == "token_embd.weight"},
        {kOddRows, tensor.columns() % kSpanWeights != 0},
        {kExperts, count("expert_count") >= 4},
        {kEightExperts, count("expert_count") == 8},
        {kTwoToAKey, sharing >= 2},
        {kFourToAKey, sharing >= 4},
        {k70B, is_70b},
        {kLargeVocabulary,
         (is_8b || is_70b) && embeddings != nullptr && embeddings->rows() >= 127999},
        {kFirstTwo, layer < 2},
        {kFirstFour, layer < 4},
        {kFirstSixteenth, layer < layers / 16},
        {kFirstEighth, layer < eighth},
        {kFavoured, layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2}}) {
    if (holds) facts |= fact;
  }
  return facts;
}

}  // namespace

const Format& target_named(std::string_view name) {
  if (const Format* foreign = find_foreign_format(name))
    fail("tileq can copy ", foreign->name, " weights, but does not make them; choose another type");
  const Format& format = format_named(name);
  if (format.is_grouped()) {
    fail("tileq imports ", format.name, " weights, but does not make them; choose another type");
  }
  return format;
}

std::optional<Preset> find_preset(std::string_view name) {
  const auto is = [&](const std::string& known) {
    return !known.empty() && same_but_for_case(name, known);
  };
  if (is("COPY")) return Preset{};
  for (const NamedPreset& preset : kPresets) {
    if (is(preset.name) || is(preset.alias) || is(std::to_string(preset.file_type))) {
      return Preset{&format_named(preset.base), preset.file_type, preset.name};
    }
  }
  for (const Format& format : all_formats()) {
    if (is(std::string(format.name)) || is(std::to_string(format.file_type))) {
      return Preset{&format, format.file_type, format.name};
    }
  }
  return {};
}

Preset preset_named(std::string_view name) {
  if (const auto preset = find_preset(name)) return *preset;
  // It refuses a type that is only imported or copied.
  if (find_format(name) != nullptr || find_foreign_format(name) != nullptr) target_named(name);
  std::string known;
  for (const Format& format : all_formats()) known += concat(format.name, ", ");
  for (const NamedPreset& preset : kPresets) {
    if (find_format(preset.name) == nullptr) known += concat(preset.name, ", ");
  }
  fail("unknown type '", name, "'; the types and presets are ", known, "COPY");
}

Role role_of(const ModelData& model, const Tensor& tensor) {
  if (tensor.name == "output.weight") return kOutput;
  if (tensor.name == "token_embd.weight")
    return model.find("output.weight") == nullptr ? kOutput : kEmbeddings;
  return conventions_of(model.metadata).role_of(tensor.name);
}

const Format& mixed_type(const Preset& preset, Engine engine, const ModelData& model,
                         const Tensor& tensor, bool guided) {
  if (!preset.format->is_coded()) return *preset.format;
  const bool is_ik = engine == Engine::kIk || !preset.format->is_in_llama_cpp();
  // The engines differ on a matrix that holds values beside something else.
  Role role = role_of(model, tensor);
  if (role == kQkv) role = is_ik ? kQuery : kValue;
  if (!is_ik && tensor.name.ends_with("attn_kv_b.weight")) role = kValue;
  const uint32_t facts = facts_of(model, tensor, guided);
  using Rules = std::span<const Rule>;
  for (const Rules rules :
       {conventions_of(model.metadata).mix_rules(), is_ik ? Rules(kIkRules) : Rules(kLlamaCppRules),
        Rules(kFeedForwardRules)}) {
    for (const Rule& rule : rules) {
      if (rule.role != role || (rule.facts & ~facts) != 0) continue;
      if (rule.presets.empty() || is_listed(rule.presets, preset.name)) {
        return rule.type.empty() ? *preset.format : format_named(rule.type);
      }
    }
  }
  return *preset.format;
}

}  // namespace tileq
