// Which type each tensor gets.
#pragma once

#include <string>
#include <string_view>

#include "ggml/model_data.h"

namespace tileq {

struct Preset {
  const Format* format = nullptr;  // Null for COPY.
  uint32_t file_type = 0;
  bool is_mix = false;  // llama-quantize gives some of its tensors larger types.
};

// Refuses a type that is only imported.
const Format& target_named(std::string_view name);

// A type name, one of llama-quantize's presets such as Q3_K_M, the number of either, or COPY.
Preset preset_named(std::string_view name);

struct Recipe {
  Preset preset;
  bool pure = false;  // The output matrix gets the base type too.
  const Format* output_type = nullptr;
  const Format* embedding_type = nullptr;
  bool allow_requantize = false;
};

struct TypeChoice {
  const Format* wanted;
  const Format* format;  // A fallback, if the rows are not whole blocks of the one wanted.
};

// Refuses to quantize what is already quantized, unless the recipe allows it.
TypeChoice choose_type(const Recipe& recipe, const ModelData& model, const Tensor& tensor);

}  // namespace tileq
