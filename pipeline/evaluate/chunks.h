#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace tileq {

// A text as whole chunks of `context` tokens. Each is run from an empty cache, and the predictions
// made in its second half are scored.
struct Chunks {
  int64_t context = 1;
  std::vector<int32_t> tokens;

  int64_t count() const { return std::ssize(tokens) / context; }
  int64_t scored() const { return context - 1 - context / 2; }
  std::span<const int32_t> chunk(int64_t index) const {
    return std::span(tokens).subspan(index * context, context);
  }
  // What is run to score a chunk: all but its last token, with `bos` in place of the first.
  std::vector<int32_t> inputs(int64_t index, std::optional<int32_t> bos) const {
    std::vector<int32_t> result(chunk(index).begin(), chunk(index).end() - 1);
    if (bos) result[0] = *bos;
    return result;
  }
  void start_each_with(std::optional<int32_t> bos) {
    for (int64_t i = 0; bos && i < count(); ++i) tokens[i * context] = *bos;
  }
};

inline constexpr int64_t kMinChunkTokens = 3;

}  // namespace tileq
