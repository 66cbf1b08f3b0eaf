// What errors in each tensor cost in KL divergence, and the file that keeps that.
//
// Divergence grows in step with squared error. So one trial of a tensor gives a price for the
// errors in each of its columns, and any type's cost follows from its errors on a sample of rows.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "ggml/tensor.h"
#include "quants/encode.h"

namespace tileq {

// A few rows, spread over a few of a tensor's matrices.
class RowSample {
 public:
  explicit RowSample(const Tensor& tensor);

  // Their places in the stack.
  static std::vector<int64_t> matrices_of(const Tensor& tensor);
  // The sum of the squared errors, each times its price. `prices` has one for each column of each
  // of those matrices, and guides the fit too.
  double cost(const Format& format, std::span<const float> prices, EncodeOptions options) const;

 private:
  const Tensor& tensor_;
  std::vector<std::vector<float>> rows_;  // Of each matrix.
};

// The prices of RowSample::cost, by the tensor's name.
using Sensitivities = std::map<std::string, std::vector<float>>;

// For the work folder, and for other ranks.
std::string pack_sensitivities(const Sensitivities& sensitivities);
Sensitivities unpack_sensitivities(std::string_view bytes);

// `inputs` is a hash of all that they were measured from.
void write_sensitivities(const Sensitivities& sensitivities, uint64_t inputs,
                         const std::filesystem::path& path);
// Refuses a file of another kind, or of other inputs.
Sensitivities read_sensitivities(const std::filesystem::path& path, uint64_t inputs);

}  // namespace tileq
