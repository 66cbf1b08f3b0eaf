#pragma once

#include <memory>

#include "ggml/backend.h"

namespace tileq {

// Runs a graph's first `layers` layers and what precedes them on one backend, and the rest on
// another. Each must get at least one layer.
std::unique_ptr<Backend> split_backend(std::unique_ptr<Backend> first, int64_t layers,
                                       std::unique_ptr<Backend> rest);

}  // namespace tileq
