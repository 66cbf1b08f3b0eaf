#include "pipeline/quantize/recipe.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ggml/bundles.h"
#include "pipeline/quantize/interleaving.h"
#include "pipeline/quantize/quantize.h"
#include "quants/foreign.h"
#include "quants/interleaved.h"

namespace tileq {
namespace {

// Small, sensitive, or read by other engines only as floats.
constexpr std::string_view kNeverQuantized[] = {"_norm.weight",
                                                "position_embd",
                                                "token_types",
                                                "ffn_gate_inp.weight",
                                                "ssm_conv1d",
                                                "ssm_x.weight",
                                                "ssm_dt.weight",
                                                "attn_rel_b.weight",
                                                "altup",
                                                "laurel",
                                                "shortconv.conv.weight",
                                                "time_mix_first",
                                                "time_mix_lerp",
                                                "time_mix_decay",
                                                ".patch_embd",
                                                ".patch_merger",
                                                ".rel_pos",
                                                "sam.pos_embd",
                                                "sam.neck.",
                                                "sam.net_"};
constexpr std::string_view kNeverQuantizedByLlamaCpp[] = {"per_layer_model_proj",
                                                          "engram_gate.weight",
                                                          "indexer.k_proj.weight",
                                                          "indexer.q_proj.weight",
                                                          "conv2d_spatial.weight",
                                                          "conv_dw",
                                                          "a.conv1d.",
                                                          "a.gen.wav.quant.",
                                                          "a.rvq.codebook",
                                                          "mm.a.code_embd"};
// RWKV's low-rank factors are named by a letter and a digit, as in time_mix_w1.weight.
constexpr std::string_view kTimeMix = "time_mix_";

bool is_time_mix_factor(std::string_view name) {
  const size_t at = name.find(kTimeMix);
  return at != std::string_view::npos && name.substr(at + kTimeMix.size()).find('.') == 2;
}

bool is_quantizable(const Tensor& tensor, Engine engine) {
  const auto is_in_name = [&](std::string_view part) {
    return tensor.name.find(part) != std::string::npos;
  };
  return tensor.name.ends_with("weight") && tensor.rows() > 1 &&
         !holds_plain_numbers(*tensor.format) && !is_time_mix_factor(tensor.name) &&
         std::ranges::none_of(kNeverQuantized, is_in_name) &&
         (engine == Engine::kIk || std::ranges::none_of(kNeverQuantizedByLlamaCpp, is_in_name));
}

// A mix would only make these larger, and no better. MXFP4 counts as published in a GGUF file too.
bool is_kept_by_mix(const Recipe& recipe, const Tensor& tensor, const Format& mixed) {
  const Format& own = *tensor.format;
  const bool is_published = !tensor.published_as.empty() || own.coding.has<PowerScales>();
  if (!is_published || !own.is_coded() || own.is_grouped()) return false;
  const Format& fitting = fitting_format(mixed, tensor.columns(), recipe.engine);
  return mixed.is_coded() && !hold_same_numbers(mixed, own) && !recipe.pure &&
         !recipe.allow_requantize && fitting.row_bytes(tensor.columns()) >= tensor.row_bytes();
}

// Its `format` is still the one wanted.
TypeChoice wanted_type(const Recipe& recipe, const ModelData& model, const Tensor& tensor) {
  const auto chosen = [](const Format* format, std::string_view reason, bool is_open = false) {
    return TypeChoice{format, format, std::string(reason), is_open};
  };
  // Floats hold what the engine cannot read as it is.
  const auto kept = [&](std::string_view reason, std::string_view floats) {
    const bool is_lacking = recipe.engine == Engine::kLlamaCpp && !tensor.format->is_in_llama_cpp();
    TypeChoice choice = chosen(is_lacking ? &format_named(floats) : tensor.format, reason);
    if (is_lacking) choice.replaced = tensor.format;
    return choice;
  };
  const auto role_type = [&](Role role) { return recipe.role_types[static_cast<size_t>(role)]; };
  const Format* base = recipe.preset.format;
  Role role = role_of(model, tensor);
  if (role == Role::kQkv && role_type(role) == nullptr) role = Role::kQuery;
  if (const auto found = recipe.repacked.find(tensor.name); found != recipe.repacked.end())
    return chosen(found->second, "--repack");
  if (base == nullptr) return chosen(tensor.format, "COPY");
  if (!is_quantizable(tensor, recipe.engine) &&
      (role != Role::kRouter || role_type(role) == nullptr)) {
    return kept("never quantized", "F32");
  }

  const bool is_embedding = tensor.name == "token_embd.weight";
  if (is_embedding && recipe.embedding_type != nullptr)
    return chosen(recipe.embedding_type, "--token-embedding-type");
  if (role == Role::kOutput && recipe.leave_output) return kept("--leave-output-tensor", "F16");
  const auto rule = std::ranges::find_if(
      recipe.rules, [&](const Rule& each) { return each.matches(tensor.name); });
  const bool has_rule = rule != recipe.rules.end() && role != Role::kRouter;
  // A rule that names tied embeddings is the more particular of the two.
  if (role == Role::kOutput && recipe.output_type != nullptr && !(is_embedding && has_rule)) {
    return chosen(recipe.output_type, "--output-tensor-type");
  }
  if (has_rule) {
    const Format* format = rule->format() != nullptr ? rule->format() : tensor.format;
    return {format, format, "the rule " + rule->text(), false, &*rule};
  }
  // A further table follows the flag only where no rule names it.
  if (role == Role::kEmbeddings && recipe.embedding_type != nullptr)
    return chosen(recipe.embedding_type, "--token-embedding-type");
  if (role_type(role) != nullptr) return chosen(role_type(role), role_flag(role));
  if (const auto found = recipe.budgeted.find(tensor.name); found != recipe.budgeted.end()) {
    return chosen(found->second, "the budget");
  }
  const Format* mixed =
      recipe.pure ? base : &mixed_type(recipe.preset, recipe.engine, model, tensor, recipe.guided);
  if (is_kept_by_mix(recipe, tensor, *mixed))
    return chosen(tensor.format, "kept as published", !tensor.published_as.empty());
  return chosen(mixed, mixed == base ? "TYPE" : concat("the ", recipe.preset.name, " mix"), true);
}

}  // namespace

Engine default_engine(const Recipe& recipe, const ModelData& model) {
  if (recipe.preset.format == nullptr) return Engine::kIk;
  Recipe trial = recipe;
  trial.engine = engine_for(*recipe.preset.format);
  const bool suits = std::ranges::all_of(model.tensors(), [&](const Tensor& tensor) {
    return wanted_type(trial, model, tensor).wanted->is_in_llama_cpp();
  });
  return suits ? trial.engine : Engine::kIk;
}

const Format* base_type(const Recipe& recipe) {
  const Format* base = recipe.preset.format;
  return base != nullptr && recipe.engine == Engine::kLlamaCpp ? &nearest_in_llama_cpp(*base)
                                                               : base;
}

void check_requantizing(const Recipe& recipe, const Tensor& tensor) {
  if (tensor.format->is_quantized() && tensor.published_as.empty() && !recipe.allow_requantize) {
    fail("tensor ", tensor.name, " is already quantized, as ", tensor.format->name,
         ". Start from a 16-bit model, or accept the loss with --allow-requantize");
  }
}

TypeChoice choose_type(const Recipe& recipe, const ModelData& model, const Tensor& tensor) {
  TypeChoice choice = wanted_type(recipe, model, tensor);
  if (recipe.engine == Engine::kLlamaCpp && !reads(recipe.engine, *choice.wanted)) {
    if (choice.wanted->is_foreign) {
      fail("tensor ", tensor.name, " is ", tensor.format->name,
           ", which llama.cpp lacks and tileq cannot decode; --engine ik leaves it as it is");
    }
    choice.replaced = std::exchange(choice.wanted, &nearest_in_llama_cpp(*choice.wanted));
  }
  choice.format = &fitting_format(*choice.wanted, tensor.columns(), recipe.engine);
  if (choice.format == tensor.format) return choice;
  if (choice.format == choice.wanted)
    choice.obstacle = obstacle_to_interleaving(*choice.format, tensor);
  if (!choice.obstacle.empty()) {
    choice.format =
        &fitting_format(format_named(choice.format->fallback), tensor.columns(), recipe.engine);
  }
  check_whole_bundles(tensor);
  if (tensor.format->is_foreign) {
    fail("tensor ", tensor.name, " is ", tensor.format->name,
         ", which tileq cannot decode, so it cannot follow ", choice.reason,
         ". The rule --custom-q '\\b", tensor_role(tensor.name), "\\b=copy' leaves it as it is");
  }
  if (choice.format->is_coded() && !hold_same_numbers(*choice.format, *tensor.format))
    check_requantizing(recipe, tensor);
  return choice;
}

std::vector<std::string> idle_settings(const Recipe& recipe, const ModelData& model) {
  std::set<const Rule*> deciding;
  std::set<std::string, std::less<>> reasons;
  for (const Tensor& tensor : model.tensors()) {
    const TypeChoice choice = wanted_type(recipe, model, tensor);
    deciding.insert(choice.rule);
    reasons.insert(choice.reason);
  }
  std::vector<std::string> sentences;
  for (const Rule& rule : recipe.rules) {
    if (deciding.contains(&rule)) continue;
    const auto match = std::ranges::find_if(model.tensors(), [&](const Tensor& tensor) {
      return is_quantizable(tensor, recipe.engine) && rule.matches(tensor.name);
    });
    // Recipes that list every tensor give F32 to norms and biases, which they keep anyway.
    const auto is_met = [&](const Tensor& tensor) {
      return tensor.format == rule.format() && rule.matches(tensor.name);
    };
    if (match == model.tensors().end() && std::ranges::any_of(model.tensors(), is_met)) continue;
    sentences.push_back(
        match == model.tensors().end()
            ? concat("the rule ", rule.text(), " matches no tensor that can be quantized")
            : concat("the rule ", rule.text(), " is shadowed: ", match->name, " follows ",
                     wanted_type(recipe, model, *match).reason));
  }
  for (size_t role = 0; role < kRoles; ++role) {
    const std::string_view flag = role_flag(static_cast<Role>(role));
    if (recipe.role_types[role] != nullptr && !reasons.contains(flag)) {
      sentences.push_back(concat(flag, " decides no tensor"));
    }
  }
  return sentences;
}

std::string_view role_flag(Role role) {
  constexpr std::array<std::string_view, kRoles> kFlags = {"",
                                                           "",
                                                           "",
                                                           "--attn-q-type",
                                                           "--attn-k-type",
                                                           "--attn-v-type",
                                                           "--attn-qkv-type",
                                                           "--attn-output-type",
                                                           "--ffn-gate-type",
                                                           "--ffn-up-type",
                                                           "--ffn-down-type",
                                                           "--ffn-gate-inp-type"};
  return kFlags[static_cast<size_t>(role)];
}

}  // namespace tileq
