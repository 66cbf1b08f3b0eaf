// Files as reports name them.
#pragma once

#include <string>

namespace tileq {

// The last part of a path, which may be that of a folder.
std::string last_part(const std::string& path);

// Without ".gguf", and without the numbers of a shard.
std::string without_ending(std::string name);

struct MadeFile {
  std::string maker;  // Empty unless it was given.
  std::string path;
};

// From MAKER=PATH, or a path, which may hold a '=' if it exists.
MadeFile read_made_file(const std::string& word);

}  // namespace tileq
