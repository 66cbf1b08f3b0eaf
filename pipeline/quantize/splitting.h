#pragma once

#include <map>
#include <string>

#include "ggml/model_data.h"

namespace tileq {

// How a result is divided into shards.
class Splitting {
 public:
  // As `source` is, or else by limits, of which 0 is none. With neither, it is one ordinary file.
  Splitting(const ModelData& source, bool as_source, int64_t most_bytes, int64_t most_tensors);

  Shards shards(const ModelData& result) const;
  // A bound on their number, whatever types bring the model to `bytes`.
  int64_t most_shards(const ModelData& model, int64_t bytes) const;

 private:
  size_t kept_ = 0;
  std::map<std::string, size_t> shard_of_;
  int64_t most_bytes_;
  int64_t most_tensors_;
};

}  // namespace tileq
