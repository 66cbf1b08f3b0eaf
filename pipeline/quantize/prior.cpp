#include "pipeline/quantize/prior.h"

#include <algorithm>

namespace tileq {
namespace {

// Empty unless the tensor is a vector of floats of that length.
std::vector<float> vector_of(const Tensor* tensor, int64_t length) {
  const bool fits = tensor != nullptr && !tensor->format->is_coded() && tensor->rows() == 1 &&
                    tensor->columns() == length;
  return finite_vector(fits ? tensor : nullptr);
}

}  // namespace

void guess_output_importance(const ModelData& source, Quantization& quantization) {
  for (Conversion& each : quantization.conversions()) {
    std::vector<float>& importance = each.guidance.importance;
    if (!each.is_fitted() || !importance.empty() || each.source.matrices() != 1 ||
        role_of(source, each.source) != Role::kOutput) {
      continue;
    }
    std::vector<float> gains = vector_of(source.find("output_norm.weight"), each.source.columns());
    if (gains.empty()) continue;
    for (float& gain : gains) gain = std::min(gain * gain, 1e30F);
    importance = gains;
    // A small gain may be there to tame a large input, so no column counts for much less than most.
    const auto middle = gains.begin() + std::ssize(gains) / 2;
    std::ranges::nth_element(gains, middle);
    for (float& value : importance) value = std::max(value, *middle);
  }
}

}  // namespace tileq
