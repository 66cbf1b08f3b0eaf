#pragma once

#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "ggml/batch.h"
#include "pipeline/evaluate/chunks.h"

namespace tileq {

// A text, in the batches that Context::evaluate would make of each chunk. Kernels are chosen by the
// size of a batch, so only the same batches give the same bits. They are numbered through the text.
class TextBatches {
 public:
  // Every token has a result. `limits` gives the largest batch and the types of the cache.
  static TextBatches whole(const Chunks& text, const Limits& limits) {
    return {text.context, text.context, text.tokens, text.context, limits};
  }
  static TextBatches whole(const Chunks& text) { return whole(text, {text.context}); }
  // As Chunks::inputs and Chunks::scored say.
  static TextBatches scored(const Chunks& text, std::optional<int32_t> bos, const Limits& limits) {
    std::vector<int32_t> tokens;
    for (int64_t i = 0; i < text.count(); ++i)
      std::ranges::copy(text.inputs(i, bos), std::back_inserter(tokens));
    return {text.context - 1, text.scored(), std::move(tokens), text.context, limits};
  }

  const Limits& limits() const { return limits_; }
  std::span<const int32_t> tokens() const { return tokens_; }
  std::span<const int32_t> chunk(int64_t index) const {
    return tokens().subspan(index * length_, length_);
  }
  int64_t chunks() const { return std::ssize(tokens_) / length_; }
  int64_t chunk_tokens() const { return length_; }
  int64_t chunk_outputs() const { return outputs_; }

  std::vector<int64_t> batches_of(std::span<const int64_t> chunks) const {
    std::vector<int64_t> batches;
    for (const int64_t chunk : chunks) {
      for (int64_t i = 0; i < per_chunk(); ++i) batches.push_back(chunk * per_chunk() + i);
    }
    return batches;
  }
  int64_t count() const { return chunks() * per_chunk(); }
  std::vector<int64_t> all() const {
    std::vector<int64_t> batches(count());
    std::iota(batches.begin(), batches.end(), 0);
    return batches;
  }
  // With its tokens, but no rows.
  Batch operator[](int64_t index) const {
    const int64_t position = index % per_chunk() * limits_.batch;
    const int64_t count = std::min(limits_.batch, length_ - position);
    return {count, position, std::clamp<int64_t>(position + count - (length_ - outputs_), 0, count),
            chunk(index / per_chunk()).subspan(position, count)};
  }

 private:
  TextBatches(int64_t length, int64_t outputs, std::vector<int32_t> tokens, int64_t context,
              const Limits& limits)
      : length_(length), outputs_(outputs), tokens_(std::move(tokens)), limits_(limits) {
    limits_.context = context;
    limits_.batch = std::min(limits.batch, context);
    limits_.outputs = std::min(outputs, limits_.batch);
  }

  int64_t per_chunk() const { return ceil_div(length_, limits_.batch); }

  int64_t length_;
  int64_t outputs_;
  std::vector<int32_t> tokens_;
  Limits limits_;
};

}  // namespace tileq
