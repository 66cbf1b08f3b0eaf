// Stands in for device.cpp where there is no CUDA Toolkit.
#include "backends/cuda/device.h"
#include "base/error.h"

namespace tileq::cuda {

int count_gpus() {
  fail("this tileq was built without CUDA; build it with the CUDA Toolkit, 12.0 or later");
}

std::shared_ptr<Device> open_gpu(const GpuChoice& /*choice*/) {
  count_gpus();
  return nullptr;
}

}  // namespace tileq::cuda
