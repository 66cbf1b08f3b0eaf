#pragma once

#include "pipeline/quantize/write.h"

namespace tileq {

bool takes_feedback(const Conversion& conversion, const WriteOptions& options);

// A tensor's fit key is a hash of all that its bytes follow from.
class FitKeys {
 public:
  FitKeys(const ModelData& source, const WriteOptions& options);

  // Every rank must call it. It refuses ranks that would not fit alike.
  void share(Ranks& ranks);

  uint64_t of(const Quantization& quantization, size_t index);
  std::vector<uint64_t> of(const Quantization& quantization);
  // What all feedback follows from.
  std::string feedback_inputs();

 private:
  const WriteOptions& options_;
  ModelHashes own_hashes_;
  ModelHashes& hashes_;
  std::string feedback_inputs_;
};

}  // namespace tileq
