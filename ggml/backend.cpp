#include "ggml/backend.h"

#include <algorithm>

#include "base/cancel.h"

namespace tileq {

Program::Program(const Graph& graph, const Limits& limits,
                 const std::function<std::unique_ptr<Executor>()>& load)
    : outline_(graph),
      check_(outline_, limits),
      executor_(load()),
      state_(executor_->layer_states(), limits,
             executor_->layer_states().empty() ? 0 : fingerprint(graph)) {}

Program::Program(const Program& other, const Limits& limits)
    : outline_(other.outline_),
      check_(outline_, limits),
      executor_(other.executor_->share(limits)),
      state_(executor_->layer_states(), limits, other.state_.model()) {}

std::span<const float> Program::run(const Batch& batch) {
  const CheckedBatch checked = check_(batch);
  check_cancelled();
  state_.advance(checked.parts);
  try {
    return executor_->run(checked);
  } catch (...) {
    // Some layers may not have stored these tokens. A recurrent one cannot take them back.
    for (const SequencePart& part : checked.parts) {
      const Extent extent = state_.extent(part.sequence);
      const int64_t before = std::min<int64_t>(part.position, extent.length);
      state_.cut(part.sequence, before < extent.earliest ? 0 : before);
    }
    throw;
  }
}

std::unique_ptr<Program> Backend::compile(const Graph& graph, const Limits& limits) const {
  return std::make_unique<Program>(graph, limits, [&] { return load(graph, limits); });
}

}  // namespace tileq
