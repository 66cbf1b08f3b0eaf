#pragma once

#include <optional>

#include "ggml/model_data.h"
#include "pipeline/ranks.h"

namespace tileq {

// Tells whether earlier work was done on the same model. Each tensor is read at most once.
class ModelHashes {
 public:
  // The model must outlive it. If its checksums are trusted, a tensor that has one is not read.
  ModelHashes(const ModelData& model, int threads, bool trusts_checksums = false);

  // Of its name, type, shape and bytes.
  uint64_t tensor(size_t index);
  // Of all that decides what the model computes.
  uint64_t whole();
  // Each rank reads some of the tensors, and tells the others.
  void share(Ranks& ranks);

 private:
  uint64_t checksum(size_t index);

  const ModelData& model_;
  int threads_;
  std::vector<std::optional<uint64_t>> checksums_;
};

// Of the first and the last row of each tensor, which tells models apart at little cost.
uint64_t sampled_hash(const ModelData& model);
// Of the keys that decide what it computes.
uint64_t settings_hash(const ModelData& model);
// Those with the model's checksums, or else with its files' sizes and times.
uint64_t quick_hash(const ModelData& model);

// Of a file's size and time.
std::string stamp_text(const std::filesystem::path& file);

// As 16 digits.
std::string hash_text(uint64_t hash);
// The same of a text's hash, for naming work by all that it follows from.
std::string name_for(const std::string& circumstances);

}  // namespace tileq
