// Which type each tensor gets.
#pragma once

#include <array>
#include <string>

#include "models/mix.h"
#include "pipeline/quantize/rules.h"

namespace tileq {

// From the weakest say to the strongest: the preset and its mix, `budgeted`, `role_types`, `rules`,
// and the settings for the output matrix and the embeddings.
struct Recipe {
  Preset preset;
  bool pure = false;  // No mix.
  const Format* output_type = nullptr;
  const Format* embedding_type = nullptr;
  bool allow_requantize = false;
  bool leave_output = false;
  bool guided = false;  // See mixed_type.
  std::array<const Format*, kRoles> role_types{};
  std::vector<Rule> rules{};  // The first that matches holds.
  std::map<std::string, const Format*> budgeted{};
  std::map<std::string, const Format*> repacked{};  // The only changes that COPY makes.
  // Whose mixes and fallbacks hold. For llama.cpp, a type that it lacks gives way to its nearest.
  Engine engine = Engine::kIk;
};

// llama.cpp, unless the preset, or a type that the recipe names for some tensor, is not one of its.
Engine default_engine(const Recipe& recipe, const ModelData& model);

struct TypeChoice {
  const Format* wanted;
  const Format* format;  // A fallback, if the rows are not whole blocks of the one wanted.
  std::string reason;
  bool is_open = false;  // Nothing but the preset had a say.
  const Rule* rule = nullptr;
  const Format* replaced = nullptr;  // What was wanted at first, if the engine lacks it.
  std::string obstacle{};  // To the one wanted, if it is interleaved and the blocks would fit.
};

// The preset's type, or the one that takes its place in the engine. Null for COPY.
const Format* base_type(const Recipe& recipe);

// Both refuse to quantize what is already quantized, unless the recipe allows it, or the model
// is published so.
void check_requantizing(const Recipe& recipe, const Tensor& tensor);
TypeChoice choose_type(const Recipe& recipe, const ModelData& model, const Tensor& tensor);

// A sentence for each rule or role type that decides no tensor.
std::vector<std::string> idle_settings(const Recipe& recipe, const ModelData& model);

// Such as "--attn-q-type". Empty for a role that has no place in Recipe::role_types.
std::string_view role_flag(Role role);

}  // namespace tileq
