// The helpers in support.h that need the tools.
#include <set>

#include "models/context.h"
#include "models/random_model.h"
#include "tests/support.h"

namespace tileq::test {

std::vector<fs::path> family_folders() {
  std::set<fs::path> folders;
  for (const fs::path& path : fs::directory_iterator(data_path("families"))) {
    if (fs::exists(path / "config.json")) folders.insert(path);
  }
  return {folders.begin(), folders.end()};
}

ModelData small_llama() {
  return random_model({.architecture = &architecture_named("llama"),
                       .context = 256,
                       .width = 256,
                       .layers = 2,
                       .feed_forward = 512,
                       .heads = 4,
                       .kv_heads = 2,
                       .head_size = 64},
                      300);
}

std::vector<float> logits_of(const ModelData& data, const Backend& backend,
                             std::span<const int32_t> tokens, int64_t outputs, int64_t batch) {
  Context model(data, backend, {batch, 4, std::ssize(tokens)});
  std::vector<float> logits;
  model.evaluate(tokens, 0, outputs, [&](int64_t first, std::span<const float> rows) {
    CHECK(first * model.vocabulary() == std::ssize(logits));
    logits.insert(logits.end(), rows.begin(), rows.end());
  });
  return logits;
}

std::vector<int32_t> some_tokens() {
  std::vector<int32_t> tokens(70);
  for (int32_t i = 0; i < 70; ++i) tokens[i] = i * i % 300;
  return tokens;
}

}  // namespace tileq::test
