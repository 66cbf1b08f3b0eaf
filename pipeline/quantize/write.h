#pragma once

#include "ggml/gguf.h"
#include "pipeline/calibrate/implied.h"
#include "pipeline/calibrate/layerwise.h"
#include "pipeline/model_hashes.h"
#include "pipeline/quantize/provenance.h"
#include "pipeline/sweep/late_checksums.h"
#include "pipeline/sweep/memory.h"

namespace tileq {

// How many of a file's tensors were not made for it, by where they came from.
struct Reuse {
  int64_t resumed = 0;
  int64_t donated = 0;
  int64_t shared = 0;  // With another output of the same call.
};

struct Output {
  Quantization& quantization;
  std::filesystem::path path;
  Shards shards{};
  std::vector<const Donor*> donors{};
  const Donor* existing = nullptr;  // What is at `path`. If that is the result already, it stays.
  Reuse reuse{};
};

struct WriteOptions {
  int threads = 1;
  const Calibration* calibration = nullptr;
  const ImpliedCovariance* implied = nullptr;  // Only without calibration.
  bool resumable = true;                       // If not, an interruption leaves nothing behind.
  bool resume = false;
  // Whatever else the bytes depend on, such as the program's version. Finished tensors are reused
  // only if it is the same.
  std::string circumstances{};
  ModelHashes* hashes = nullptr;  // Of the source, if the caller has them.
  MemoryCap cap{};
  Ranks* ranks = &Ranks::alone();
  WorkFolder* folder = nullptr;  // Several ranks need one. Without it, all is kept in memory.
  LateChecksums* checksums = nullptr;
  Forecast* forecast = nullptr;  // It is told of this rank's work.

  OnWeights progress{};             // Of what reaches the outputs.
  std::function<void()> on_step{};  // Now and then in between.
  std::function<void(int64_t layers)> on_reused_layers{};
  std::function<void()> on_reused{};  // Once Reuse::resumed and Reuse::donated are known.
  std::function<void(const Coverage& coverage)> on_calibrated{};
};

// Writes quantizations of `source`. It calibrates once for them all, and fits a tensor once for
// each type. Unless a lone output is refused, finished tensors stay in the outputs'
// partial_path(), for `resume`. The bytes depend neither on that, nor on the other outputs, the
// threads, the ranks or the cap.
void write_quantized(const ModelData& source, std::span<Output> outputs,
                     const WriteOptions& options);

// Of writing them from the start, but without their own room on the disk.
Estimate estimate_writing(const ModelData& source, std::span<Output> outputs,
                          const WriteOptions& options, bool with_time);

}  // namespace tileq
