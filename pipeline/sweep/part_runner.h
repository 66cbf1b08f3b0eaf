#pragma once

#include "ggml/backend.h"
#include "pipeline/sweep/batches.h"
#include "pipeline/sweep/text_rows.h"

namespace tileq {

// What a part's program is asked for.
Limits limits_of(const GraphPart& part, const Limits& text);

// One part, loaded. Of a table of embeddings, it loads only the rows that the text looks up.
class PartRunner {
 public:
  // The part and the text must outlive it. `graph` is the part's, perhaps with other weights.
  PartRunner(const GraphPart& part, Graph graph, const TextBatches& text, const Backend& backend);
  PartRunner(const GraphPart& part, const TextBatches& text, const Backend& backend)
      : PartRunner(part, part.graph, text, backend) {}

  // Both take a chunk's batches in order. The result is valid until the next call.
  std::span<const float> result(int64_t batch, const TextRows& rows);
  // Adds what the part yields to `rows`.
  void advance(int64_t batch, TextRows& rows);

 private:
  using Inputs = std::vector<std::vector<float>>;

  Inputs pair_inputs(int64_t batch, const TextRows& rows) const;
  std::vector<float> experts_results(int64_t batch, const TextRows& rows, int64_t width) const;

  const GraphPart& part_;
  const TextBatches& text_;
  std::vector<int32_t> distinct_;  // The text's ids, in order, if the part looks them up.
  std::unique_ptr<Program> program_;
};

}  // namespace tileq
