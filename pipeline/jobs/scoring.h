// The job that measures a model on a text.
#pragma once

#include "pipeline/evaluate/perplexity.h"
#include "pipeline/evaluate/states_file.h"
#include "pipeline/jobs/resources.h"
#include "pipeline/sweep/batches.h"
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
  Limits limits(const RunOptions& run) const { return with_cache_types({tokens_at_once()}, run); }
};

// Returns the option of the text's file.
Option& list_chunks(OptionList& list, ChunkOptions& chunks);

// Refuses a base file of that size that could not be written. One forgotten flag turns reading such
// a file into writing it, so any other file under that name is refused too.
void check_new_base(const std::string& path, int64_t bytes,
                    std::span<const std::filesystem::path> inputs);

StatesOrigin origin_of(const std::string& path, const ModelData& model, const RunOptions& run);

// What a HeadBaseline holds.
int64_t baseline_bytes(const Graph& head, const Chunks& chunks, const ChunkOptions& options);

struct PerplexityOptions {
  std::string model{};
  ChunkOptions chunks{};
  std::string base_file{};  // It is written, unless `divergence` is set.
  bool divergence = false;
  RunOptions run{};
  std::string base_format = "logits";
  std::string base_model{};  // Of a file of hidden states, if it has moved.
  bool resume = false;
  bool dry_run = false;
};

void list_options(OptionList& list, PerplexityOptions& options);

struct PerplexityResult {
  Scores scores;
  int64_t chunks = 0;
  int64_t context = 0;
  std::optional<Estimate> estimate{};  // All that a dry run gives.
};

PerplexityResult measure_perplexity(const PerplexityOptions& options, Monitor& monitor);

}  // namespace tileq
