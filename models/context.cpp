#include "models/context.h"

#include "models/model_graph.h"

namespace tileq {

Context::Context(const ModelData& data, const Backend& backend, const Limits& limits)
    : Context(build_model_graph(data, limits.context), backend, limits) {}

Context::Context(const Graph& graph, const Backend& backend, const Limits& limits)
    : limits_(limits), vocabulary_(graph.nodes().back().width) {
  limits_.batch = std::min(limits_.batch, limits_.context);
  limits_.outputs = std::min(limits_.outputs, limits_.batch);
  program_ = backend.compile(graph, limits_);
}

void Context::evaluate(std::span<const int32_t> tokens, int64_t position, int64_t outputs,
                       const OnLogits& on_logits) {
  const int64_t first_output = std::ssize(tokens) - outputs;
  for (int64_t done = 0; done < std::ssize(tokens);) {
    const int64_t outputs_from = std::max(done, first_output);
    const int64_t end =
        std::min({std::ssize(tokens), done + limits_.batch, outputs_from + limits_.outputs});
    const auto logits = program_->run({.count = end - done,
                                       .position = position + done,
                                       .outputs = std::max<int64_t>(0, end - outputs_from),
                                       .tokens = tokens.subspan(done, end - done)});
    if (on_logits && !logits.empty()) on_logits(outputs_from - first_output, logits);
    done = end;
  }
}

}  // namespace tileq
