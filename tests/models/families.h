// For the tests of the models in data/families.
#pragma once

#include "backends/cpu/backend.h"
#include "models/checkpoint/checkpoint.h"
#include "tests/support.h"

namespace tileq::test {

inline ModelData fixture(const std::string& name) {
  return open_model(data_path("families/" + name), Need::kWeights);
}

inline std::unique_ptr<Backend> exact_cpu() {
  return cpu::make_backend({.precision = Precision::kExact});
}

inline std::vector<float> logits(const ModelData& model, Precision precision = Precision::kExact) {
  return logits_of(model, *cpu::make_backend({.precision = precision}), some_tokens(), 60, 64);
}

}  // namespace tileq::test
