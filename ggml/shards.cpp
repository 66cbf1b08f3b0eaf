#include "ggml/shards.h"

#include <algorithm>
#include <iomanip>

#include "base/error.h"
#include "base/os/os.h"

namespace tileq {

namespace fs = std::filesystem;

namespace {

constexpr std::string_view kNumbers = "-00000-of-00000";

std::string stem_of(const fs::path& name) {
  return os::to_utf8(name.extension() == ".gguf" ? name.stem() : name.filename());
}

}  // namespace

bool names_a_shard(const fs::path& path) {
  const auto fits = [](char c, char form) {
    return form == '0' ? c >= '0' && c <= '9' : c == form;
  };
  const std::string stem = stem_of(path);
  const size_t ending = stem.size() - std::min(stem.size(), kNumbers.size());
  return std::ranges::equal(stem.substr(ending), kNumbers, fits);
}

fs::path shard_path(const fs::path& name, size_t index, size_t count) {
  std::string stem = stem_of(name);
  if (names_a_shard(name)) stem.resize(stem.size() - kNumbers.size());
  return name.parent_path() /
         os::from_utf8(concat(stem, '-', std::setfill('0'), std::setw(5), index + 1, "-of-",
                              std::setw(5), count, ".gguf"));
}

std::vector<fs::path> shard_paths(const fs::path& name, const Shards& shards) {
  if (shards.empty()) return {name};
  if (!name.has_filename()) fail("the name of the output file is empty");
  std::vector<fs::path> paths(shards.size());
  for (size_t i = 0; i < paths.size(); ++i) paths[i] = shard_path(name, i, paths.size());
  return paths;
}

}  // namespace tileq
