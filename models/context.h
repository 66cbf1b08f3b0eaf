#pragma once

#include <functional>
#include <memory>
#include <span>

#include "ggml/backend.h"
#include "ggml/model_data.h"

namespace tileq {

// A language model, loaded on a backend, with the keys and values of one sequence.
class Context {
 public:
  // The batch and outputs of `limits` are lowered to what its context can use.
  Context(const ModelData& data, const Backend& backend, const Limits& limits);
  // From a graph that starts at token ids. Its result stands for the logits.
  Context(const Graph& graph, const Backend& backend, const Limits& limits);

  // Rows of logits, and the index of the first among all the outputs of this call.
  using OnLogits = std::function<void(int64_t first, std::span<const float> logits)>;

  // Runs `tokens` from `position`, a batch at a time. The last `outputs` of them yield logits.
  void evaluate(std::span<const int32_t> tokens, int64_t position, int64_t outputs,
                const OnLogits& on_logits = {});

  int64_t vocabulary() const { return vocabulary_; }
  const Limits& limits() const { return limits_; }
  Program::Memory memory() const { return program_->memory(); }
  std::string activity() const { return program_->activity(); }

 private:
  Limits limits_;
  int64_t vocabulary_ = 0;
  std::unique_ptr<Program> program_;
};

}  // namespace tileq
