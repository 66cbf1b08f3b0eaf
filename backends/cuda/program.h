#pragma once

#include <memory>

#include "backends/cuda/choices.h"
#include "backends/cuda/device.h"
#include "backends/cuda/placement.h"

namespace tileq::cuda {

// Backend::load and Backend::compile, without first checking the device.
std::unique_ptr<Executor> load(const std::shared_ptr<Device>& device, const Graph& graph,
                               const Limits& limits, const Choices& choices,
                               const Placement& placement = {});
std::unique_ptr<Program> compile(const std::shared_ptr<Device>& device, const Graph& graph,
                                 const Limits& limits, const Choices& choices,
                                 const Placement& placement = {});

}  // namespace tileq::cuda
