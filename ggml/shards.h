// A split model is several whole GGUF files, each with some of the tensors. The first has the keys.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace tileq {

inline constexpr int64_t kMaxShards = 1 << 14;

// Every shard has these.
inline constexpr const char* kShardNumberKey = "split.no";  // From 0.
inline constexpr const char* kShardCountKey = "split.count";
inline constexpr const char* kAllTensorsKey = "split.tensors.count";

// How many of the tensors, in order, each shard holds. Empty for one ordinary file.
using Shards = std::vector<size_t>;

// NAME-00001-of-00003.gguf for index 0 of 3. `name` may end in .gguf, or be that of another shard.
std::filesystem::path shard_path(const std::filesystem::path& name, size_t index, size_t count);

bool names_a_shard(const std::filesystem::path& path);

// The files of a model that is written under `name`.
std::vector<std::filesystem::path> shard_paths(const std::filesystem::path& name,
                                               const Shards& shards);

}  // namespace tileq
