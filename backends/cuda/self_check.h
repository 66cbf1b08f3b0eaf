// What a device has to show before it is trusted.
#pragma once

#include <functional>
#include <memory>
#include <set>

#include "backends/cuda/choices.h"
#include "backends/cuda/device.h"

namespace tileq::cuda {

enum class Use { kPlain, kSensitive, kExperts };

// Checks a few small products against the CPU, and refuses a device that disagrees.
void check_against_cpu(const std::shared_ptr<Device>& device, const Format& format, Use use,
                       const Choices& choices);

using Warn = std::function<void(const std::string&)>;

// Makes each check once, and keeps what came of it. Any thread may call it.
//
// An optional path is taken if the device has it, its variable is not 0, and it passes. One that
// fails gets one warning, and the older path takes its place.
class SelfChecks {
 public:
  // All the Devices of one GPU have the same.
  static std::shared_ptr<SelfChecks> of(const Device& device);

  // Sets the paths of `choices`. The format may be null. Refuses a device that fails even without
  // them.
  void run(const std::shared_ptr<Device>& device, const Format* format, Use use, Choices& choices,
           const Warn& warn);

 private:
  void check_launching(Device& device, const Warn& warn);
  void check_format(const std::shared_ptr<Device>& device, const Format& format, Use use,
                    const Choices& choices, const Warn& warn);

  std::mutex mutex_;
  bool has_paths_ = false;
  Paths paths_;
  std::set<std::tuple<uint32_t, Use, Precision, std::optional<Method>>> passed_;
};

// Of a variable such as TILEQ_CUDA_WGMMA.
bool is_switched_off(const char* variable);

}  // namespace tileq::cuda
