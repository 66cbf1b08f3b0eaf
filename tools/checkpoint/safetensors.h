#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/mapped_file.h"

namespace tileq {

// Its bytes are known to lie within its file.
struct StoredTensor {
  std::string dtype;
  std::vector<int64_t> shape;  // Row length last, as in PyTorch.
  std::shared_ptr<const MappedFile> file;
  int64_t offset = 0;
  int64_t bytes = 0;
};

struct Safetensors {
  std::map<std::string, StoredTensor> tensors;
  std::vector<std::filesystem::path> files;
};

// model.safetensors, or the shards that model.safetensors.index.json names. Failing those, the
// only such file of another name.
Safetensors read_safetensors(const std::filesystem::path& folder);

}  // namespace tileq
