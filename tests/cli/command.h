#pragma once

#include <string>
#include <vector>

#include "tests/support.h"

namespace tileq::test {

using Words = std::vector<std::string>;

inline Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

struct Outcome {
  int status;
  std::string out;
  std::string log;
  int64_t peak_bytes;  // Resident.
};

// Runs the built program. `shell_prefix` goes in front of it, to set limits or the environment.
Outcome run_tileq(const std::vector<std::string>& arguments, const std::string& shell_prefix = "");

// Its stdout, having required success.
std::string output_of(const std::vector<std::string>& arguments);

double number_after(const std::string& text, const std::string& label);

// A folder that holds model.gguf, which is small_llama(), and text.txt.
struct Workspace : Folder {
  Workspace();

  std::string model = *this / "model.gguf";
  std::string text = *this / "text.txt";
  std::string out = *this / "out";
};

// The status, the message, and a folder left as it was.
void check_refusal(const Workspace& work, const std::vector<std::string>& arguments,
                   const std::string& cause, int status = 1, const std::string& shell_prefix = "");

}  // namespace tileq::test
