#pragma once

#include <tileq.h>

#include "ggml/model_data.h"

namespace tileq::api {

// Refuses null.
const ModelData& data_of(const tileq_file* file);

}  // namespace tileq::api
