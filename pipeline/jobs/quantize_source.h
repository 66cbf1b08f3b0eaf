#pragma once

#include "pipeline/calibrate/imatrix.h"
#include "pipeline/calibrate/implied.h"
#include "pipeline/jobs/quantize.h"
#include "pipeline/model_hashes.h"
#include "pipeline/quantize/target.h"
#include "pipeline/quantize/trials.h"

namespace tileq {

// A model to quantize, with the statistics that guide that. All the files made from it share them.
class QuantizeSource {
 public:
  // It keeps references to the options and the monitor.
  QuantizeSource(ModelData model, const QuantizeOptions& options, Monitor& monitor);

  // Whether it was made from a model with tensors of the same names, types and shapes.
  bool is_from(const ModelData& model) const { return layout_ == layout_of(model); }

  const ModelData& model() const { return model_; }
  ModelHashes& hashes() { return *hashes_; }
  const Imatrix* imatrix() const { return imatrix_ ? &*imatrix_ : nullptr; }
  const Calibration* calibration() const { return calibration_ ? &*calibration_ : nullptr; }
  const ImpliedCovariance* implied() const { return implied_ ? &*implied_ : nullptr; }

  // Gives it the importances that are known.
  void guide(Quantization& quantization) const;
  // What the fitted bytes depend on, besides the weights, the statistics and the effort.
  std::string circumstances() const;

  // Refuses now a file of sensitivities that find_costs() could not write.
  void check_sensitivities() const;
  // Every rank must call the next two. The first gives nothing if the sensitivities are kept.
  std::optional<Estimate> trial_needs(const MemoryCap& cap, bool with_time);
  // Measures the sensitivities, or reads them.
  void find_costs(TrialOptions options);
  TypeCosts& type_costs() { return *type_costs_; }

 private:
  static std::string layout_of(const ModelData& model);
  ImpliedCovariance::Importances importances() const;
  Trials trials() const;
  uint64_t trial_inputs(const Trials& trials);
  std::filesystem::path sensitivities_path(uint64_t inputs) const;
  std::unique_ptr<Backend> trial_backend(Monitor& monitor) const;
  std::optional<Chunks> given_probe() const;
  Sensitivities measure(const Trials& trials, TrialOptions options);

  const QuantizeOptions& options_;
  Monitor& monitor_;
  std::string layout_;
  ModelData model_;
  std::unique_ptr<ModelHashes> hashes_;
  std::optional<Imatrix> imatrix_;
  std::optional<ImpliedCovariance> implied_;
  std::unique_ptr<Backend> backend_;
  std::optional<Calibration> calibration_;
  std::unique_ptr<TypeCosts> type_costs_;
};

}  // namespace tileq
