#include "models/mix.h"

#include "base/letters.h"
#include "models/conventions.h"
#include "models/mix_engines.h"
#include "models/tensor_layer.h"
#include "quants/foreign.h"
#include "quants/interleaved.h"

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
    {"Q2_K", "Q2_K", 10},           {"Q2_K_S", "Q2_K", 21},
    {"Q3_K_S", "Q3_K", 11},         {"Q3_K_M", "Q3_K", 12, "Q3_K"},
    {"Q3_K_L", "Q3_K", 13},         {"Q4_K_S", "Q4_K", 14},
    {"Q4_K_M", "Q4_K", 15, "Q4_K"}, {"Q5_K_S", "Q5_K", 16},
    {"Q5_K_M", "Q5_K", 17, "Q5_K"}, {"IQ2_S", "IQ2_XS", 28},
    {"IQ2_M", "IQ2_S", 29},         {"IQ2_M_R4", "IQ2_S_R4", 229, "IQ2_S_R4"},
    {"IQ3_XS", "IQ3_S", 22},        {"IQ3_M", "IQ3_S", 27},
    {"IQ3_KL", "IQ3_K", 146},       {"MXFP4_MOE", "MXFP4", 38, "", "Q8_0"},
};

using enum Role;
using namespace mix;

// For both engines, after their own.
// clang-format off
constexpr Rule kSharedRules[] = {
    {kEmbeddings, "IQ1_S IQ1_M IQ2_XXS IQ2_XS", kAlways, "Q2_K"},
    {kEmbeddings, "IQ2_S IQ2_M IQ3_XXS", kAlways, "IQ3_S"},
    {kEmbeddings, "TQ1_0 TQ2_0 Q2_0", kAlways, "Q4_K"},

    {kQuery, "IQ3_XXS", kAlways, "IQ2_S"},
    {kQuery, "IQ3_XS", kAlways, "IQ3_XXS"},
    {kKey, "IQ3_XXS", kAlways, "IQ2_S"},
    {kKey, "IQ3_XS", kAlways, "IQ3_XXS"},

    {kDown, "Q2_K", kAlways, "Q3_K"},
    {kDown, "Q2_K_S", kFirstEighth, "Q4_K"},
    {kDown, "IQ3_XXS", kFirstEighth | kUnguided, "Q4_K"},
    {kDown, "IQ3_XXS", kUnguided, "Q3_K"},
    {kDown, "Q3_K_M", kFirstSixteenth, "Q5_K"},
    {kDown, "Q3_K_M", kAlways, "Q4_K"},
    {kDown, "Q3_K_L", kAlways, "Q5_K"},
    {kDown, "Q4_K_S", kFirstEighth, "Q5_K"},
    {kDown, "Q4_K_M Q5_K_M", kFavoured, "Q6_K"},
    {kDown, "IQ4_NL IQ4_XS", kFirstEighth | kUnguided, "Q5_K"},
    {kDown, "Q4_0", kFirstEighth | kGuided, "Q4_1"},
    {kDown, "Q5_0", kFirstEighth | kGuided, "Q5_1"},

    {kGate, "IQ3_XS", kMiddle, "IQ3_XXS"},
    {kUp, "IQ3_XS", kMiddle, "IQ3_XXS"},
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
int64_t layer_number(std::string_view name) { return std::max<int64_t>(tensor_layer(name), 0); }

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

// Whether fewer down matrices come before this one than an eighth of the layers.
bool is_early_matrix(const ModelData& model, const Tensor& tensor, Turn by_layer) {
  constexpr int64_t kMostLayers = 512;
  if (by_layer.index >= std::min(by_layer.count, kMostLayers) / 8) return false;
  int64_t before = 0;
  for (int64_t layer = 0; layer <= by_layer.index; ++layer) {
    for (const char* kind : {"", "_exps", "_shexp"}) {
      const std::string name = concat("blk.", layer, ".ffn_down", kind, ".weight");
      if (name == tensor.name) return before < by_layer.count / 8;
      if (model.find(name) != nullptr) ++before;
    }
  }
  return before < by_layer.count / 8;
}

// The engines differ on a matrix that holds keys or values beside something else.
Role role_in_engine(const ModelData& model, const Tensor& tensor, bool is_ik) {
  const Role role =
      tensor.name == "per_layer_token_embd.weight" ? kEmbeddings : role_of(model, tensor);
  if (is_ik) return role == kQkv ? kQuery : role;
  if (role == kQkv || tensor.name.ends_with("attn_kv_b.weight")) return kValue;
  if (role == kKey && !tensor.name.ends_with("attn_k.weight")) return kOther;
  if (role == kQuery && !tensor.name.ends_with("attn_q.weight")) return kOther;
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
        {kFused, tensor.name.ends_with("attn_qkv.weight")},
        {kSharedExpert, tensor.name.ends_with("_shexp.weight")},
        {kTwoExperts, count("expert_count") >= 2},
        {kExperts, count("expert_count") >= 4},
        {kManyExperts, count("expert_count") >= 8},
        {kEightExperts, count("expert_count") == 8},
        {kTwoToAKey, sharing >= 2},
        {kFourToAKey, sharing >= 4},
        {k70B, is_70b},
        {kLargeVocabulary,
         (is_8b || is_70b) && embeddings != nullptr && embeddings->rows() >= 127999},
        {kFirstLayer, index == 0},
        {kFirstTwo, index < 2},
        {kFirstFour, index < 4},
        {kFirstSixteenth, index < turn.count / 16},
        {kFirstEighth, index < eighth},
        {kEarlyMatrix, is_early_matrix(model, tensor, turn)},
        {kMiddle, index >= eighth && index < 7 * turn.count / 8},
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
  for (const std::span<const Format> formats : {all_formats(), interleaved_formats()}) {
    for (const Format& format : formats) {
      if (is(std::string(format.name)) || is(std::to_string(format.file_type)))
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
  fail("unknown type '", name, "'; the types and presets are ", known,
       "the interleaved ones such as IQ4_K_R4, and COPY");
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
  const bool has_twin = preset.format->is_interleaved() && preset.format->interleaving->has_twin();
  const EngineRules own = has_twin ? interleaved_rules() : is_ik ? ik_rules() : llama_cpp_rules();
  for (const auto rules : {own.lowest, conventions_of(model.metadata).mix_rules(), own.usual,
                           std::span<const Rule>(kSharedRules)}) {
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
