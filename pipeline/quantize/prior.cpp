#include "pipeline/quantize/prior.h"

#include <algorithm>
#include <cmath>

#include "pipeline/evaluate/statistics.h"

namespace tileq {
namespace {

// Empty unless the tensor is a vector of floats of that length.
std::vector<float> vector_of(const Tensor* tensor, int64_t length) {
  const bool fits = tensor != nullptr && !tensor->format->is_coded() && tensor->rows() == 1 &&
                    tensor->columns() == length;
  return finite_vector(fits ? tensor : nullptr);
}

// So that the median of those that are not zero is 1.
std::vector<float> in_medians(std::vector<float> values) {
  for (float& value : values) value = std::isfinite(value) ? std::min(value, 1e30F) : 0;
  const float typical = positive_median(values);
  for (float& value : values) value = typical > 0 ? std::min(value / typical, 1e30F) : 0;
  return values;
}

// The last matrix of that role that is no stack and has importances.
const Conversion* last_guided(const ModelData& source, const Quantization& quantization,
                              Role role) {
  const Conversion* last = nullptr;
  for (const Conversion& each : quantization.conversions()) {
    const std::string& name = each.source.name;
    if (std::ssize(each.guidance.importance) != each.source.columns() ||
        each.source.matrices() != 1 || role_of(source, each.source) != role) {
      continue;
    }
    // By the layer's number, since tensors may be in any order.
    const auto rank = [](const std::string& text) { return std::pair(text.find('.', 4), text); };
    if (last == nullptr || rank(name) > rank(last->source.name)) last = &each;
  }
  return last;
}

// Guesses at the mean square of each channel of the last residual: what the last feed-forward
// network reads of it, and what that adds to it.
std::vector<std::vector<float>> last_residual(const ModelData& source,
                                              const Quantization& quantization, int64_t width) {
  std::vector<std::vector<float>> guesses;
  if (const Conversion* up = last_guided(source, quantization, Role::kUp);
      up != nullptr && up->source.columns() == width) {
    const std::string layer = up->source.name.substr(0, up->source.name.find(".ffn_"));
    std::vector<float> gains = vector_of(source.find(layer + ".ffn_norm.weight"), width);
    for (size_t j = 0; j < gains.size(); ++j)
      gains[j] = up->guidance.importance[j] / (gains[j] * gains[j]);
    if (!gains.empty()) guesses.push_back(std::move(gains));
  }
  if (const Conversion* down = last_guided(source, quantization, Role::kDown);
      down != nullptr && down->source.rows() == width && !down->source.format->is_foreign) {
    std::vector<float>& sums = guesses.emplace_back(width);
    for (int64_t j = 0; j < width; ++j) {
      const std::vector<float> row = down->source.decode(j, 1);
      for (size_t k = 0; k < row.size(); ++k)
        sums[j] += row[k] * row[k] * down->guidance.importance[k];
    }
  }
  return guesses;
}

}  // namespace

void guess_output_importance(const ModelData& source, Quantization& quantization) {
  for (Conversion& each : quantization.conversions()) {
    std::vector<float>& importance = each.guidance.importance;
    if (!importance.empty() || each.source.matrices() != 1 ||
        role_of(source, each.source) != Role::kOutput) {
      continue;
    }
    std::vector<float> gains = vector_of(source.find("output_norm.weight"), each.source.columns());
    if (gains.empty()) continue;
    for (float& gain : gains) gain = std::min(gain * gain, 1e30F);
    importance = gains;
    // A small gain may be there to tame a large input, so no column counts for much less than most.
    std::vector<float> sorted = gains;
    const auto middle = sorted.begin() + std::ssize(sorted) / 2;
    std::ranges::nth_element(sorted, middle);
    for (float& value : importance) value = std::max(value, *middle);

    for (std::vector<float>& guess : last_residual(source, quantization, std::ssize(gains))) {
      for (size_t j = 0; j < gains.size(); ++j) guess[j] *= gains[j];
      guess = in_medians(std::move(guess));
      for (size_t j = 0; j < gains.size(); ++j)
        importance[j] = std::max(importance[j], std::min(guess[j] * *middle, 1e30F));
    }
  }
}

}  // namespace tileq
