#include "pipeline/file_names.h"

#include <filesystem>

#include "ggml/shards.h"

namespace tileq {

std::string last_part(const std::string& path) {
  const std::filesystem::path whole = std::filesystem::absolute(path).lexically_normal();
  return (whole.has_filename() ? whole : whole.parent_path()).filename();
}

std::string without_ending(std::string name) {
  const std::string_view ending = names_a_shard(name) ? "-00001-of-00002.gguf" : ".gguf";
  if (name.ends_with(".gguf")) name.resize(name.size() - ending.size());
  return name;
}

MadeFile read_made_file(const std::string& word) {
  const size_t equals = word.find('=');
  if (equals == 0 || equals >= word.find('/') || std::filesystem::exists(word)) return {"", word};
  return {word.substr(0, equals), word.substr(equals + 1)};
}

}  // namespace tileq
