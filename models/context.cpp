#include "models/context.h"

#include <algorithm>

#include "base/error.h"
#include "models/model_graph.h"

namespace tileq {
namespace {

Limits lowered(Limits limits) {
  const int64_t sequences = std::clamp<int64_t>(limits.sequences, 1, kMaxSequences);
  limits.batch = std::min(limits.batch, std::clamp(limits.context, {}, kMaxContext) * sequences);
  limits.outputs = std::min(limits.outputs, limits.batch);
  return limits;
}

}  // namespace

Context::Context(const ModelData& data, const Backend& backend, const Limits& limits)
    : Context(build_model_graph(data, limits.context), backend, limits) {}

Context::Context(const Graph& graph, const Backend& backend, const Limits& limits)
    : limits_(lowered(limits)),
      loaded_context_(limits.context),
      program_(backend.compile(graph, limits_)) {}

Context::Context(const Context& other, const Limits& limits)
    : limits_(lowered(limits)), loaded_context_(other.loaded_context_) {
  if (limits.context > loaded_context_) {
    fail("a context of ", limits.context, " cannot share weights that were loaded for one of ",
         loaded_context_);
  }
  program_ = std::make_unique<Program>(*other.program_, limits_);
}

void Context::Pending::clear() {
  for (auto* list : {&tokens, &sequences, &positions, &output_tokens}) list->clear();
}

Batch Context::Pending::batch() const {
  return {.count = std::ssize(tokens),
          .outputs = std::ssize(output_tokens),
          .tokens = tokens,
          .sequences = sequences,
          .positions = positions,
          .output_tokens = output_tokens};
}

void Context::evaluate(std::span<const SequenceTokens> sequences, const OnLogits& on_logits) {
  for (const SequenceTokens& each : sequences)
    check_fit(std::ssize(each.tokens), each.position, limits_);
  int64_t outputs_done = 0;
  const auto run = [&] {
    const auto logits = program_->run(pending_.batch());
    if (on_logits && !logits.empty()) on_logits(outputs_done, logits);
    outputs_done += std::ssize(pending_.output_tokens);
    pending_.clear();
  };
  pending_.clear();
  for (const SequenceTokens& each : sequences) {
    for (int64_t i = 0; i < std::ssize(each.tokens); ++i) {
      const bool is_output = std::ssize(each.tokens) - i <= each.outputs;
      if (std::ssize(pending_.tokens) == limits_.batch ||
          (is_output && std::ssize(pending_.output_tokens) == limits_.outputs)) {
        run();
      }
      if (is_output) pending_.output_tokens.push_back(static_cast<int32_t>(pending_.tokens.size()));
      pending_.tokens.push_back(each.tokens[i]);
      pending_.sequences.push_back(each.sequence);
      pending_.positions.push_back(static_cast<int32_t>(each.position + i));
    }
  }
  if (!pending_.tokens.empty()) run();
}

void Context::evaluate(std::span<const int32_t> tokens, int64_t position, int64_t outputs,
                       const OnLogits& on_logits) {
  const SequenceTokens only{0, position, tokens, outputs};
  evaluate({&only, 1}, on_logits);
}

}  // namespace tileq
