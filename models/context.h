#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ggml/backend.h"
#include "ggml/model_data.h"

namespace tileq {

// Tokens that continue a sequence, or replace it from `position` on.
struct SequenceTokens {
  int32_t sequence = 0;
  int64_t position = 0;
  std::span<const int32_t> tokens{};
  int64_t outputs = 0;  // How many of the last yield logits.
};

// A language model, loaded on a backend, with the state of its sequences.
class Context {
 public:
  // The batch and outputs of `limits` are lowered to what its context and sequences can use.
  Context(const ModelData& data, const Backend& backend, const Limits& limits);
  // From a graph that starts at token ids. Its result stands for the logits.
  Context(const Graph& graph, const Backend& backend, const Limits& limits);
  // Over the weights of another, as Program shares them. A longer context than the one that they
  // were loaded for is refused, since a model's RoPE can depend on it.
  Context(const Context& other, const Limits& limits);

  // Rows of logits, and the index of the first among all the outputs of this call.
  using OnLogits = std::function<void(int64_t first, std::span<const float> logits)>;

  // Runs the tokens in the order given, as many at a time as fit in a batch, whatever their
  // sequences. If a batch is refused, those before it have run.
  void evaluate(std::span<const SequenceTokens> sequences, const OnLogits& on_logits = {});
  // The same for sequence 0 alone.
  void evaluate(std::span<const int32_t> tokens, int64_t position, int64_t outputs,
                const OnLogits& on_logits = {});

  // To copy, cut back, save and load sequences.
  State& state() { return program_->state(); }

  int64_t vocabulary() const { return program_->outline().nodes.back().width; }
  const Limits& limits() const { return limits_; }
  Program::Memory memory() const { return program_->memory(); }
  std::string activity() const { return program_->activity(); }
  int64_t launches() const { return program_->launches(); }

 private:
  // The batch that is being filled.
  struct Pending {
    std::vector<int32_t> tokens;
    std::vector<int32_t> sequences;
    std::vector<int32_t> positions;
    std::vector<int32_t> output_tokens;

    void clear();
    Batch batch() const;
  };

  Limits limits_;
  int64_t loaded_context_;
  std::unique_ptr<Program> program_;
  Pending pending_;
};

}  // namespace tileq
