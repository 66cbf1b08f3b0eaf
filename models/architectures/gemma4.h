// Gemma 4's own keys, which gemma4_config.cpp makes from config.json and gemma4.cpp builds by.
#pragma once

#include "models/architectures/gemma.h"

namespace tileq::gemma4 {

inline constexpr std::string_view kLocalHeadKey = "attention.key_length_swa";
inline constexpr std::string_view kLocalValueKey = "attention.value_length_swa";
inline constexpr std::string_view kLocalTurnedKey = "rope.dimension_count_swa";
inline constexpr std::string_view kBorrowersKey = "attention.shared_kv_layers";
inline constexpr std::string_view kLayerInputKey = "embedding_length_per_layer_input";
// These two may be lists, with an entry for each layer.
inline constexpr std::string_view kKvHeadsKey = "attention.head_count_kv";
inline constexpr std::string_view kLengthKey = "feed_forward_length";
// Of the global layers. Other converters do not write it: they just leave out attn_v.
inline constexpr std::string_view kKeysAsValuesKey = "attention.keys_as_values";

inline bool is_local(const Hyperparameters& shape, int64_t layer) {
  return shape.window_of(layer) > 0;
}

// The last layer of the same type that has keys and values of its own.
int64_t lender_of(const Hyperparameters& shape, int64_t layer, int64_t borrowers);

// Of the model types gemma4_text and gemma4_unified_text.
void parse_text(const Json& json, Config& config);
void parse_unified(const Json& json, Config& config);

}  // namespace tileq::gemma4
