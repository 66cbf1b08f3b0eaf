#pragma once

#include <memory>

#include "backends/cuda/placement.h"
#include "backends/cuda/self_check.h"

namespace tileq::cuda {

struct Options {
  Precision precision = Precision::kFast;
  std::optional<Method> method{};  // Followed wherever the format allows it.
  Placement placement{};
  // Whether a GPU's thresholds are measured, unless TILEQ_CUDA_MEASURE is 0.
  bool measures = false;
  Warn warn = [](const std::string& /*text*/) {};
  Warn log = [](const std::string& /*text*/) {};
};

// What a device may do with the formats that it has been prepared for.
class Preparation {
 public:
  Preparation(std::shared_ptr<Device> device, Options options);

  // Makes the self-checks, and finds the thresholds. The format may be null.
  void add(const Format* format, Use use);

  const std::shared_ptr<Device>& device() const { return device_; }
  const Options& options() const { return options_; }
  const Choices& choices() const { return choices_; }

 private:
  std::shared_ptr<Device> device_;
  Options options_;
  std::shared_ptr<SelfChecks> checks_;
  Choices choices_;
  std::set<const Format*> measured_;
};

// It prepares for a format before it first multiplies by it. Results repeat to the bit on one kind
// of device, under the same thresholds.
std::unique_ptr<Backend> make_backend(std::shared_ptr<Device> device, Options options = {});

}  // namespace tileq::cuda
