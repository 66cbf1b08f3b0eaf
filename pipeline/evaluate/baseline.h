// The predictions that a KL divergence is measured from.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ggml/backend.h"
#include "ggml/model_data.h"
#include "pipeline/evaluate/chunks.h"

namespace tileq {

// A record is one scored token. They are numbered through the whole text.
class Baseline {
 public:
  struct Record {
    std::vector<float> log_probabilities;
    float floor;  // Values equal to it may have been lower.
  };

  virtual ~Baseline() = default;
  virtual int64_t vocabulary() const = 0;
  // Until the next call, any thread may read these records.
  virtual void prepare(int64_t /*first*/, int64_t /*count*/) const {}
  virtual Record read(int64_t record) const = 0;
};

// The final hidden states of a chunk's scored tokens: what a model's output matrix multiplies.
using ChunkStates = std::function<std::vector<float>(int64_t chunk)>;

// Holds only a model's head. Logits are a hundred times larger than the hidden states, so they are
// computed again whenever they are needed.
class HeadBaseline final : public Baseline {
 public:
  // Up to `batch` records of one chunk can be prepared at once.
  HeadBaseline(const Graph& head, const Backend& backend, const Chunks& chunks, int64_t batch,
               ChunkStates states);

  int64_t vocabulary() const override { return head_->outline().nodes.back().width; }
  void prepare(int64_t first, int64_t count) const override;
  Record read(int64_t record) const override;

 private:
  int64_t scored_;
  ChunkStates states_;
  std::unique_ptr<Program> head_;
  mutable int64_t chunk_ = -1;
  mutable std::vector<float> rows_;
  mutable int64_t first_ = 0;
  mutable std::span<const float> logits_;
};

// The logarithm of the sum of exp(logit).
double log_sum_exp(std::span<const float> logits);
std::vector<float> log_softmax(std::span<const float> logits);

// The KL divergence of `logits` from `expected`, to second order. That keeps its digits however
// small it is.
double small_divergence(std::span<const float> expected, std::span<const float> logits);

}  // namespace tileq
