// What the fuzzer feeds, and the tests replay. Each target takes any bytes, and may throw only
// Error.
#pragma once

#include <map>
#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace tileq::test::fuzz {

struct Target {
  std::string_view name;
  void (*run)(std::string_view input);
  std::vector<std::string> (*seeds)();  // Inputs that it accepts.
  bool takes_json;
};

const std::vector<Target>& targets();

// Several files in one input: each follows a line "=== NAME".
using Bundle = std::map<std::string, std::string>;
std::string bundled(const Bundle& files);
Bundle unbundled(std::string_view input);

// It parts the two shards of a split GGUF file.
inline constexpr std::string_view kNextShard = "NEXT";

// Changes one value so that JSON stays JSON, which changing bytes seldom does.
void change_a_value(std::string& text, std::mt19937& engine);

std::vector<std::string> gguf_seeds();
std::vector<std::string> checkpoint_seeds();
std::vector<std::string> imatrix_seeds();
std::vector<std::string> logits_seeds();
std::vector<std::string> tokenizer_seeds();
std::vector<std::string> model_seeds();

}  // namespace tileq::test::fuzz
