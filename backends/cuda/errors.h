#pragma once

#include "base/error.h"

namespace tileq::cuda {

// It says nothing against the device or its kernels.
class OutOfMemory : public SystemError {
 public:
  using SystemError::SystemError;
};

}  // namespace tileq::cuda
