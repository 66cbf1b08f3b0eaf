#include "pipeline/quantize/splitting.h"

#include <algorithm>

#include "ggml/gguf.h"

namespace tileq {

Splitting::Splitting(const ModelData& source, bool as_source, int64_t most_bytes,
                     int64_t most_tensors)
    : most_bytes_(most_bytes == 0 ? INT64_MAX : most_bytes),
      most_tensors_(most_tensors == 0 ? INT64_MAX : most_tensors) {
  if (!as_source) return;
  for (const size_t count : source.shards) {
    for (size_t i = 0; i < count; ++i)
      shard_of_.emplace(source.tensors()[shard_of_.size()].name, kept_);
    ++kept_;
  }
}

Shards Splitting::shards(const ModelData& result) const {
  if (std::min(most_bytes_, most_tensors_) < INT64_MAX) {
    return fill_shards(result, most_bytes_, most_tensors_);
  }
  if (kept_ == 0) return {};
  // By name, since fusing gates leaves fewer tensors.
  Shards counts(kept_);
  size_t shard = 0;
  for (const Tensor& tensor : result.tensors()) {
    shard = std::max(shard, shard_of_.at(tensor.name));
    ++counts[shard];
  }
  return counts;
}

int64_t Splitting::most_shards(const ModelData& model, int64_t bytes) const {
  if (std::min(most_bytes_, most_tensors_) == INT64_MAX) return static_cast<int64_t>(kept_);
  const int64_t tensors = std::ssize(model.tensors());
  // Two neighbours would have been one, unless they are over a limit together.
  return std::min(tensors + 1, 2 * (bytes / most_bytes_) + tensors / most_tensors_ + 3);
}

}  // namespace tileq
