// What the other engines need of a file, beyond its types.
#pragma once

#include "ggml/model_data.h"
#include "quants/engine.h"

namespace tileq {

// Whether their loaders do not expect a tensor of that name in the architecture `family`.
bool engines_refuse(std::string_view family, std::string_view tensor);

// For an architecture that tileq does not know, this goes by the types alone.
bool runs_in(Engine engine, const ModelData& model);

// llama.cpp looks for "phi3" in general.name, and then refuses a vocabulary that is not Phi-3's.
// This puts a space into the name of such a model.
void avoid_reserved_name(Metadata& metadata);

}  // namespace tileq
