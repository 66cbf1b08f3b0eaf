// Most formats need rows of whole spans. A feed-forward network whose width is no multiple of that
// can be given more neurons, all of zeros, and then computes the same.
#pragma once

#include "ggml/model_data.h"
#include "pipeline/calibrate/imatrix.h"
#include "pipeline/monitor.h"

namespace tileq {

// Refuses a model that tileq does not run, since another might treat such neurons differently.
ModelData with_padded_feed_forward(const ModelData& model, Monitor& monitor);

// Widens the entries for `model` to suit its padded form. The new columns hardly count.
void pad_imatrix(const ModelData& model, Imatrix& imatrix);

}  // namespace tileq
