// The short text on which a budget tries each tensor.
#pragma once

#include "ggml/backend.h"
#include "ggml/model_data.h"
#include "pipeline/evaluate/chunks.h"

namespace tileq {

// The starts of a few chunks, spread over the text.
Chunks probe_from(const Chunks& text);
// As many tokens of prose, dialogue, code and other languages. Nothing if tileq cannot tokenize for
// the model.
std::optional<Chunks> built_in_probe(const ModelData& model);
// As many tokens, which the model writes. That needs all of it in memory.
Chunks probe_written_by(const ModelData& model, const Backend& backend);
// As many zeros.
Chunks blank_probe(const ModelData& model);

}  // namespace tileq
