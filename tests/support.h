#pragma once

#include <doctest/doctest.h>

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "ggml/backend.h"
#include "ggml/model_data.h"

namespace tileq::test {

namespace fs = std::filesystem;

fs::path data_path(const std::string& name);

// The folders in data/checkpoints.
inline const std::vector<std::string> kCheckpoints = {
    "llama", "llama-3",   "llama-linear", "qwen2",           "qwen3",   "gpt2",   "mistral",
    "phi3",  "phi3-long", "qwen3-moe",    "qwen3-moe-fused", "mixtral", "gemma3", "gemma3-vision"};

// Those in data/families.
std::vector<fs::path> family_folders();

// A fresh folder, with a space and another script in its name, that is removed afterwards.
class Folder {
 public:
  Folder();
  ~Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  fs::path operator/(const std::string& name) const;
  std::vector<std::string> listing() const;
  fs::path copy_checkpoint(const std::string& name) const;

 private:
  fs::path path_;
};

std::string read_file(const fs::path& path);
void write_file(const fs::path& path, std::string_view bytes);
// Replaces the first occurrence, which has to exist.
void edit_file(const fs::path& path, std::string_view from, std::string_view to);

// The message of the Error that `work` throws, or "accepted".
std::string refusal(const std::function<void()>& work);
void check_contains(const std::string& text, const std::string& part);
void check_refused(const std::string& cause, const std::function<void()>& work);

// Those in the list.
std::vector<const Format*> coded_formats();
// Those, the inner ones, and grouped ones with every layout of either backend.
std::vector<const Format*> unpacked_formats();
// Those, and the float formats.
std::vector<const Format*> kernel_formats();

// Each row has the 254 finite codes of F8_E4M3, and starts one code after the row before.
Tensor every_e4m3(int64_t rows);

std::vector<float> gaussian(int64_t count, uint32_t seed, float deviation = 1);
Tensor encoded(const Format& format, int64_t columns, std::span<const float> weights);
// Every field takes random values, with finite scales.
Tensor random_bits(const Format& format, int64_t columns, int64_t rows, uint32_t seed);

// Two layers, with rows of 256.
ModelData small_llama();
// 70 of its tokens.
std::vector<int32_t> some_tokens();
// Of the last `outputs` tokens, run `batch` at a time.
std::vector<float> logits_of(const ModelData& data, const Backend& backend,
                             std::span<const int32_t> tokens, int64_t outputs, int64_t batch);

// The RMS of the difference over that of `expected`.
double relative_difference(std::span<const float> actual, std::span<const float> expected);

}  // namespace tileq::test
