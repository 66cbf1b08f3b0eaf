#pragma once

#include "backends/cuda/device.h"
#include "ggml/backend.h"

namespace tileq::cuda {

// It takes its memory when the first rows come. If the device then has too little, the CPU sums.
std::unique_ptr<Gram> make_gram(std::shared_ptr<Device> device, int64_t width);

}  // namespace tileq::cuda
