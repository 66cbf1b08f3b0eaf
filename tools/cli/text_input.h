// The text that -f or --calibration names.
#pragma once

#include "models/text/text_file.h"
#include "models/tokenizer/tokenizer.h"
#include "tools/cli/commands.h"

namespace tileq::cli {

class TextInput {
 public:
  explicit TextInput(const TextFileArguments& arguments);

  std::string whole() { return start(SIZE_MAX); }

  // As llama-perplexity takes them: without a last newline. If `chunks` is positive, only enough
  // of the file for so many, or for two, is read.
  std::vector<int32_t> tokens(const Tokenizer& tokenizer, int64_t context, int64_t chunks,
                              bool parse_special = false);

 private:
  std::string start(size_t bytes, bool without_last_newline = false);

  const TextFileArguments& arguments_;
  TextFile file_;
  bool has_warned_ = false;
};

}  // namespace tileq::cli
