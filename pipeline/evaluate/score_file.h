#pragma once

#include <filesystem>
#include <map>

#include "pipeline/evaluate/perplexity.h"

namespace tileq {

// Scores that are kept as JSON, each under a hash of all that it follows from.
class ScoreFile {
 public:
  struct Entry {
    Summary quant;
    Summary base;
  };

  // Refuses a file that holds anything else. With an empty path, nothing is kept.
  explicit ScoreFile(std::filesystem::path path);

  void check_writable(std::span<const std::filesystem::path> inputs) const;

  std::optional<Entry> find(const std::string& circumstances) const;
  // Writes the file at once.
  void add(const std::string& circumstances, const Entry& entry);

 private:
  std::filesystem::path path_;
  std::map<std::string, Entry> entries_;
};

}  // namespace tileq
