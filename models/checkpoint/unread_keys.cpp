#include "models/checkpoint/unread_keys.h"

#include <algorithm>
#include <utility>

#include "base/letters.h"

namespace tileq {
namespace {

constexpr int kMostKeysTried = 1024;

// They are about files, tokens, training or sampling, or a parser reads them only in some configs.
constexpr std::string_view kIdleKeys =
    "architectures auto_map model_type dtype torch_dtype vocab_size is_causal quantization_config "
    "compression_config initializer_range use_cache cache_implementation return_dict "
    "pretraining_tp ep_size seq_aux id2label label2id task_specific_params use_bfloat16 do_sample "
    "temperature top_k top_p typical_p max_length num_beams num_beam_groups num_return_sequences "
    "length_penalty repetition_penalty gradient_checkpointing tie_word_embeddings "
    "sliding_window max_window_layers layer_types partial_rotary_factor rope_theta rope_parameters "
    "original_max_position_embeddings name_or_path attn_implementation problem_type is_decoder "
    "min_length early_stopping no_repeat_ngram_size max_sequence_length "
    "output_attentions output_hidden_states output_router_logits output_scores output_past "
    "n_routed_experts num_mtp_layers num_local_experts";
constexpr std::string_view kIdleParts[] = {
    "_token_id", "_token_index", "tokenizer", "dropout", "pdrop", "transformers", "unsloth",
    "aux_loss",  "jitter",       "vision",    "image",   "mm_",   "perceiver",    "pixel_"};
// Which of these count depends on the type of RoPE. For text, the sections of mrope do not.
constexpr std::string_view kRopeKeys =
    "type rope_type rope_theta factor partial_rotary_factor original_max_position_embeddings "
    "attention_factor beta_fast beta_slow mscale mscale_all_dim truncate low_freq_factor "
    "high_freq_factor long_factor short_factor full_attention sliding_attention mrope_section "
    "mrope_interleaved finetuned";

bool is_idle(const std::string& key, const Json& value, const ModelType& type) {
  return value.empty() || value == false || value == 0 || key.starts_with('_') ||
         key.ends_with("_token") || is_listed(kIdleKeys, key) || is_listed(type.idle_keys, key) ||
         std::ranges::any_of(kIdleParts, [&](std::string_view part) {
           return key.find(part) != std::string::npos;
         });
}

bool is_accepted(const Json& json, const Architecture& architecture, const ModelType& type) {
  Config config;
  config.shape.architecture = &architecture;
  try {
    concerning_json("", [&] { type.parse(json, config); });
  } catch (const Error&) {
    return false;
  }
  return true;
}

}  // namespace

// A parser that reads a key refuses nonsense under it. So no list of the keys that it reads is
// needed, which could go stale.
std::vector<std::string> unread_keys(Json json, const Architecture& architecture,
                                     const ModelType& type) {
  std::vector<std::string> unread;
  int tried = 0;
  for (const auto& item : json.items()) {
    if (is_idle(item.key(), item.value(), type)) continue;
    if (++tried > kMostKeysTried) fail("it has over ", kMostKeysTried, " settings");
    Json own = std::exchange(item.value(), Json::parse("[[[0]]]"));
    if (is_accepted(json, architecture, type)) unread.push_back(concat("'", item.key(), "'"));
    item.value() = std::move(own);
  }
  for (const char* parent : {"rope_scaling", "rope_parameters"}) {
    const Json& rope = member(json, parent);
    for (auto item = rope.begin(); rope.is_object() && item != rope.end(); ++item) {
      if (!is_listed(kRopeKeys, item.key()) && !is_idle(item.key(), item.value(), type))
        unread.push_back(concat("'", parent, '.', item.key(), "'"));
    }
  }
  return unread;
}

}  // namespace tileq
