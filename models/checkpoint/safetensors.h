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
  bool is_cut = false;  // From a stack of experts.
};

struct Safetensors {
  std::map<std::string, StoredTensor> tensors{};
  std::vector<std::filesystem::path> files{};
  // Where an index disagrees with its shards.
  std::map<std::string, std::string> absent{};  // Tensors that no shard has, with the one listed.
  std::vector<std::string> misplaced{};  // Those that it lists in another shard, or not at all.
};

// The file or index called `name`. Without one, model.safetensors or model.safetensors.index.json,
// and failing those, the only such file of another name. Refuses a file whose tensors do not cover
// its data exactly.
Safetensors read_safetensors(const std::filesystem::path& folder, const std::string& name);

}  // namespace tileq
