// What the other engines need of a file, beyond its types.
#pragma once

#include "ggml/model_data.h"
#include "quants/engine.h"

namespace tileq {

// For an architecture that tileq does not know, this goes by the types alone.
bool runs_in(Engine engine, const ModelData& model);

// llama.cpp looks for Phi-3 in general.name, and then refuses a vocabulary that is not that
// model's. This puts a space into the name of such a model.
void avoid_reserved_name(Metadata& metadata);

}  // namespace tileq
