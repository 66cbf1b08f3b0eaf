// Chooses the types that bring a model to a size.
#pragma once

#include "pipeline/quantize/sensitivity.h"

namespace tileq {

// One of the first two is positive.
struct Target {
  double bits_per_weight = 0;  // Over all the tensors.
  int64_t file_bytes = 0;
  int64_t shards = 0;  // At most, if it is split.
};

class TargetSearch {
 public:
  // It decides the tensors that `plan` leaves open, among the types that an engine for `base`
  // reads. Refuses a target that those cannot come within 1% of.
  TargetSearch(const Quantization& plan, const Format& base, const Target& target);

  // The types among which it will choose, and the one that it will try, for each tensor.
  const Trials& trials() const { return trials_; }

  // Without calibration, sensitivity is measured on a text that the model writes.
  std::map<std::string, const Format*> choose(const ModelData& source, const Backend& backend,
                                              const Calibration* calibration, int threads,
                                              const OnStage& progress);

  // Whether the choice came within 1% under the target, which a model of few tensors may not allow.
  bool landed() const { return landed_; }

 private:
  EncodeOptions options_;
  Trials trials_;
  int64_t least_ = 0;  // Bytes, for the open tensors.
  int64_t most_ = 0;
  bool landed_ = false;
};

}  // namespace tileq
