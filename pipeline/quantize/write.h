#pragma once

#include "ggml/gguf.h"
#include "pipeline/calibrate/layerwise.h"
#include "pipeline/quantize/quantize.h"

namespace tileq {

struct WriteOptions {
  int threads = 1;
  const Calibration* calibration = nullptr;
  bool resumable = true;  // If not, an interruption leaves nothing behind.
  bool resume = false;
  // Whatever else the bytes depend on, such as the program's version. Finished tensors are reused
  // only if it is the same.
  std::string circumstances{};
  Shards shards{};
  OnWeights progress{};
  std::function<void(int64_t tensors)> on_reused{};
  std::function<void(const Coverage& coverage)> on_calibrated{};
};

// Writes a quantization of `source`. Unless the source itself is refused, finished tensors stay in
// partial_path(output), for `resume`. The bytes depend neither on that nor on the threads.
void write_quantized(const ModelData& source, Quantization& quantization,
                     const std::filesystem::path& output, const WriteOptions& options);

}  // namespace tileq
