// Stands in for device.cpp where there is no CUDA Toolkit.
#include "backends/cuda/device.h"
#include "base/error.h"

namespace tileq::cuda {

std::shared_ptr<Device> open_gpu(int /*most_multiprocessors*/, int /*most_shared_bytes*/) {
  fail("this tileq was built without CUDA; build it with the CUDA Toolkit, 12.0 or later");
}

}  // namespace tileq::cuda
