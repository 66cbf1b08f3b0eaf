// Scores a model on a text. Each chunk's scores are kept in the work folder, and added up in order,
// so neither a stop nor the number of ranks changes the result.
#pragma once

#include "pipeline/evaluate/perplexity.h"
#include "pipeline/jobs/text_runner.h"

namespace tileq {

struct TextScoring {
  const Chunks& chunks;
  const RunOptions& run;
  WorkFolder& folder;
  Monitor& monitor;
  Stage stage = Stage::kScoring;
  bool resume = false;
  const Baseline* base = nullptr;
  std::string base_name{};  // It stands for the base.
  bool saves_logits = false;
  LogitsWriter* writer = nullptr;  // Only the first rank has it.

  // Every rank must call it. It does not finish the stage.
  Scores score(TextRunner& runner, const ModelData& model) const;
};

}  // namespace tileq
