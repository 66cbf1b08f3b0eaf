// The job that measures a model on a text.
#pragma once

#include "pipeline/evaluate/perplexity.h"
#include "pipeline/loading.h"
#include "pipeline/text_input.h"

namespace tileq {

// For running a model over a text, in chunks.
struct ChunkOptions {
  TextOptions text{};
  int64_t context = 512;
  int64_t count = -1;  // All.
  int64_t micro_batch = 512;
  int64_t batch = 2048;

  int64_t tokens_at_once() const { return std::min(batch, micro_batch); }
};

// Returns the option of the text's file.
Option& list_chunks(OptionList& list, ChunkOptions& chunks);

struct PerplexityOptions {
  std::string model{};
  ChunkOptions chunks{};
  std::string base_file{};  // It is written, unless `divergence` is set.
  bool divergence = false;
  RunOptions run{};
};

void list_options(OptionList& list, PerplexityOptions& options);

struct PerplexityResult {
  Scores scores;
  int64_t chunks = 0;
  int64_t context = 0;
};

PerplexityResult measure_perplexity(const PerplexityOptions& options, Monitor& monitor);

}  // namespace tileq
