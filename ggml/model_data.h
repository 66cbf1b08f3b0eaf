#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "ggml/metadata.h"
#include "ggml/shards.h"
#include "ggml/tensor.h"

namespace tileq {

// Keys and tensors under their GGUF names, whether they come from a GGUF file or a checkpoint.
class ModelData {
 public:
  Metadata metadata;
  std::vector<std::filesystem::path> files;  // What it reads from, which must not be written over.
  std::vector<std::string> warnings;         // Doubts about its source, for the user.
  Shards shards;                             // As its source was split.

  // Refuses a bad shape or a repeated name. Tensors keep their addresses, through a move too.
  void add(Tensor tensor);

  const std::deque<Tensor>& tensors() const { return tensors_; }
  const Tensor* find(const std::string& name) const;
  // Refuses a missing one.
  const Tensor& tensor(const std::string& name) const;

  int64_t weights() const;
  int64_t bytes() const;

 private:
  std::deque<Tensor> tensors_;
  std::map<std::string, size_t> index_;
};

}  // namespace tileq
