#pragma once

#include <atomic>

#include "backends/cuda/device.h"
#include "ggml/backend.h"

namespace tileq::cuda {

// It takes its memory when the first rows come. If the device then has too little, the CPU sums,
// and `fell_back` is set.
std::unique_ptr<Gram> make_gram(std::shared_ptr<Device> device, int64_t width,
                                std::shared_ptr<std::atomic<bool>> fell_back);

}  // namespace tileq::cuda
