#pragma once

#include <memory>

#include "backends/cuda/plan.h"
#include "base/parallel.h"
#include "ggml/backend.h"

namespace tileq::cuda {

enum class Use { kPlain, kSensitive, kExperts };

// Checks a few small products against the CPU, and refuses a device that disagrees.
void check_against_cpu(const std::shared_ptr<Device>& device, const Format& format, Use use,
                       const Choices& choices);

// It makes that check before it first multiplies by a format. Results repeat to the bit on one kind
// of device. `threads` pack the weights.
std::unique_ptr<Backend> make_backend(std::shared_ptr<Device> device, const Choices& choices = {},
                                      int threads = default_threads());

}  // namespace tileq::cuda
