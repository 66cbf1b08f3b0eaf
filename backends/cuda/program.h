#pragma once

#include <memory>

#include "backends/cuda/plan.h"
#include "ggml/backend.h"

namespace tileq::cuda {

// Backend::load and Backend::compile, without first checking the device. `threads` pack the
// weights.
std::unique_ptr<Executor> load(const std::shared_ptr<Device>& device, const Graph& graph,
                               const Limits& limits, const Choices& choices, int threads);
std::unique_ptr<Program> compile(const std::shared_ptr<Device>& device, const Graph& graph,
                                 const Limits& limits, const Choices& choices, int threads);

}  // namespace tileq::cuda
