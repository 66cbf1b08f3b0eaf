#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tileq {

// A text as whole chunks of `context` tokens. Each is run from an empty cache, and the predictions
// made in its second half are scored.
struct Chunks {
  int64_t context = 0;
  std::vector<int32_t> tokens;

  int64_t count() const { return std::ssize(tokens) / context; }
  int64_t scored() const { return context - 1 - context / 2; }
  std::span<const int32_t> chunk(int64_t index) const {
    return std::span(tokens).subspan(index * context, context);
  }
};

inline constexpr int64_t kMinChunkTokens = 3;

}  // namespace tileq
