#pragma once

#include "ggml/model_data.h"

namespace tileq {

// Refuses the zeros that an unfinished download leaves in a model's GGUF or safetensors files. It
// samples each file, and finds runs of at least a thousandth of it. Real runs of zeros, such as
// padding, are told apart by starting where a row does, or below other zeros.
void refuse_holes(const ModelData& model);

}  // namespace tileq
