// Checks a model's tensors against their checksums just before they are used. A model that is
// larger than memory would otherwise be read twice. Damage then shows late, but before any result.
#pragma once

#include "ggml/checksums.h"
#include "pipeline/sweep/parts.h"

namespace tileq {

class LateChecksums {
 public:
  // For a model that has been checked already.
  LateChecksums() = default;
  // Refuses at once what it can without reading the matrices. `path` is for messages.
  LateChecksums(const ModelData& model, std::string path, int threads);

  // As far as the part reads its tensors. A stack's verdict comes with its last group.
  void check(const GraphPart& part);
  void check(const std::string& tensor);
  void check_rest();
  // An earlier run of this job has checked them, or another rank will.
  void skip(const GraphPart& part);
  void skip(const std::string& tensor) { open_.erase(tensor); }

 private:
  struct Reading {
    Tensor tensor;
    uint64_t checksum;
    Hasher hasher;
    int64_t rows_done = 0;
  };

  // Each is a name, and the fraction of its rows.
  void read(const std::map<std::string, double>& tensors);

  std::string path_;
  int threads_ = 1;
  std::map<std::string, Reading> open_;
};

}  // namespace tileq
