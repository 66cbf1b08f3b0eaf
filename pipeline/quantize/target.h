// Chooses the types that bring a model to a size.
#pragma once

#include "pipeline/quantize/budget.h"
#include "pipeline/quantize/quantize.h"
#include "pipeline/quantize/sensitivities.h"

namespace tileq {

// One of the first two is positive.
struct Target {
  double bits_per_weight = 0;  // Over all the tensors.
  int64_t file_bytes = 0;
  int64_t shards = 0;  // At most, if it is split.
};

// The KL divergence that each type would add, worked out when it is first wanted.
class TypeCosts {
 public:
  // The model must outlive it.
  TypeCosts(const ModelData& model, Sensitivities sensitivities, const EncodeOptions& options,
            int threads)
      : model_(model),
        sensitivities_(std::move(sensitivities)),
        options_(options),
        threads_(threads) {}

  // They stay zero for a tensor that was not measured.
  void fill_in(const std::string& tensor, std::vector<Offer>& offers);

 private:
  const ModelData& model_;
  Sensitivities sensitivities_;
  EncodeOptions options_;
  int threads_;
  std::map<std::string, std::map<const Format*, double>> known_;
};

class TargetSearch {
 public:
  // It decides the tensors that `plan` leaves open, among the types that an engine for `base`
  // reads. Refuses a target that those cannot come within 1% of.
  TargetSearch(const Quantization& plan, const Format& base, const Target& target);

  // The types among which it will choose, for each tensor.
  const std::map<std::string, std::vector<Offer>>& offers() const { return offers_; }

  std::map<std::string, const Format*> choose(TypeCosts& costs);

  // Whether the choice came within 1% under the target, which a model of few tensors may not allow.
  bool landed() const { return landed_; }

 private:
  void drop_slow_offers(const Quantization& plan);

  std::map<std::string, std::vector<Offer>> offers_;
  int64_t least_ = 0;  // Bytes, for the open tensors.
  int64_t most_ = 0;
  bool landed_ = false;
};

}  // namespace tileq
