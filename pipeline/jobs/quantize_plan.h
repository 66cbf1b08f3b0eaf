#pragma once

#include "pipeline/jobs/quantize_source.h"
#include "pipeline/quantize/interleaving.h"
#include "pipeline/quantize/overrides.h"
#include "pipeline/quantize/splitting.h"
#include "pipeline/quantize/write.h"

namespace tileq {

// One file to write: its types, its keys and its shards. The functions are called in this order.
class QuantizePlan {
 public:
  // Refuses bad usage, so that no source need be read for that.
  QuantizePlan(QuantizeOptions options, Monitor& monitor);

  const QuantizeOptions& options() const { return options_; }

  // The model in the form that this recipe starts from.
  ModelData prepare(ModelData model);
  // Refuses whatever would stop the file, before any long work. The source must outlive the plan.
  void start(QuantizeSource& source);
  // Meets any budget, and reports the plan.
  void settle();

  const QuantizeSource* source() const { return source_; }
  bool fits_any() const;
  // Until a budget is met, its target.
  int64_t file_bytes() const;
  std::filesystem::path first_file() const { return shard_paths(options_.output, shards_)[0]; }
  Output output() { return {*quantization_, options_.output, shards_}; }
  QuantizeResult result() const;

 private:
  void choose_types();
  std::string method() const;

  QuantizeOptions options_;
  Monitor& monitor_;
  Recipe recipe_;
  std::vector<Override> overrides_;
  std::optional<Repacker> repacker_;
  std::unique_ptr<Splitting> splitting_;
  QuantizeSource* source_ = nullptr;
  std::optional<TargetSearch> search_;
  std::unique_ptr<Quantization> quantization_;
  Shards shards_;
};

}  // namespace tileq
