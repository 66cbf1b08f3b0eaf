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
  std::string_view dense{};
};

// The other presets are named after their types.
constexpr NamedPreset kPresets[] = {
    {"Q2_K", "Q2_K", 10},
    {"Q2_K_S", "Q2_K", 21},
    {"Q3_K_S", "Q3_K", 11},
    {"Q3_K_M", "Q3_K", 12, "Q3_K"},
    {"Q3_K_L", "Q3_K", 13},
    {"Q4_K_S", "Q4_K", 14},
    {"Q4_K_M", "Q4_K", 15, "Q4_K"},
    {"Q5_K_S", "Q5_K", 16},
    {"Q5_K_M", "Q5_K", 17, "Q5_K"},
    {"IQ3_KL", "IQ3_K", 146},
    {"MXFP4_MOE", "MXFP4", 38, "", "Q8_0"},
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

int64_t count_in(const Metadata& metadata, const char* key, int64_t fallback = 0) {
  const std::string family = metadata.text("general.architecture", "");
  return std::clamp<int64_t>(setting(metadata, concat(family, '.', key), fallback), 0, INT32_MAX);
}

// 0 for a tensor outside the layers.
int64_t layer_number(std::string_view name) {
  unsigned layer = 0;
  if (name.starts_with("blk.")) std::from_chars(name.data() + 4, name.data() + name.size(), layer);
  return layer;
}

// Where a tensor stands among those of its role.
struct Turn {
  int64_t index;
  int64_t count;
};

// Both engines count the matrices of values, which some layers lack. ik_llama.cpp has a fused one
// in the total, but gives it no turn.
Turn turn_of_values(const ModelData& model, Turn by_layer, bool is_ik) {
  constexpr int64_t kMostLayers = 512;  // This takes their square, and no model has so many.
  if (by_layer.count > kMostLayers) return by_layer;
  Turn turn = by_layer;
  for (int64_t layer = 0; layer < by_layer.count; ++layer) {
    const auto has = [&, prefix = "blk." + std::to_string(layer)](const char* stem) {
      return model.find(prefix + stem + ".weight") != nullptr;
    };
    if (has(".attn_v") || !has(".attn_norm")) continue;
    const bool is_counted =
        has(".attn_qkv") || (!is_ik && (has(".attn_kv_b") || has(".attn_qkv_gate")));
    if (!is_counted) --turn.count;
    if (layer < by_layer.index && (is_ik || !is_counted)) --turn.index;
  }
  return turn;
}

// The engines differ on a matrix that holds keys or values beside something else.
Role role_in_engine(const ModelData& model, const Tensor& tensor, bool is_ik) {
  const Role role = role_of(model, tensor);
  if (is_ik) return role == kQkv ? kQuery : role;
  if (role == kQkv || tensor.name.ends_with("attn_kv_b.weight")) return kValue;
  if (role == kKey && !tensor.name.ends_with("attn_k.weight")) return kOther;
  const bool is_tied = model.find("output.weight") == nullptr;
  return is_tied && tensor.name == "per_layer_token_embd.weight" ? kOutput : role;
}

uint32_t facts_of(const ModelData& model, const Tensor& tensor, Turn turn, bool guided) {
  const auto count = [&](const char* key, int64_t fallback = 0) {
    return count_in(model.metadata, key, fallback);
  };
  const int64_t layers = count("block_count");
  const int64_t heads = count("attention.head_count");
  const int64_t key_heads = count("attention.head_count_kv", heads);
  const int64_t sharing = key_heads == 0 ? 0 : heads / key_heads;
  const bool is_70b = layers == 80 && sharing > 1;
  const bool is_8b = conventions_of(model.metadata).counts_as_8b(layers, count("embedding_length"));
  const Tensor* embeddings = model.find("token_embd.weight");
  const int64_t index = turn.index;
  const int64_t eighth = turn.count / 8;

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
        {kFirstTwo, index < 2},
        {kFirstFour, index < 4},
        {kFirstSixteenth, index < turn.count / 16},
        {kFirstEighth, index < eighth},
        {kFavoured, index < eighth || index >= 7 * turn.count / 8 || (index - eighth) % 3 == 2}}) {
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
      return Preset{&format_named(preset.base), preset.file_type, preset.name,
                    find_format(preset.dense)};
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

bool is_in_prediction_layer(const Metadata& metadata, std::string_view tensor) {
  const int64_t carried = count_in(metadata, "nextn_predict_layers");
  return carried > 0 && tensor.starts_with("blk.") &&
         layer_number(tensor) >= count_in(metadata, "block_count") - carried;
}

const Format& mixed_type(const Preset& preset, Engine engine, const ModelData& model,
                         const Tensor& tensor, bool guided) {
  if (!preset.format->is_coded()) return *preset.format;
  if (preset.dense_format != nullptr)
    return tensor.name.find("_exps.") != std::string::npos ? *preset.format : *preset.dense_format;
  // llama.cpp has the type MXFP4, but no preset of that name.
  const bool is_ik =
      engine == Engine::kIk || !preset.format->is_in_llama_cpp() || preset.name == "MXFP4";
  const Role role = role_in_engine(model, tensor, is_ik);
  Turn turn{layer_number(tensor.name), count_in(model.metadata, "block_count")};
  if (role == kValue) turn = turn_of_values(model, turn, is_ik);
  const uint32_t facts = facts_of(model, tensor, turn, guided);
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
