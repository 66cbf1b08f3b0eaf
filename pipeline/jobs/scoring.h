// The jobs that measure a model on a text.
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

struct CompareOptions {
  std::string base{};
  std::vector<std::string> quants{};
  ChunkOptions chunks{};
  RunOptions run{.precision = "exact"};
  // Files that the caller will write from the result. One that could not or should not be written
  // is refused before the long part.
  std::vector<std::string> reports{};
};

void list_options(OptionList& list, CompareOptions& options);

struct ComparedModel {
  std::string name;  // The last part of its path, unless two would be the same.
  int64_t bytes = 0;
  double bits_per_weight = 0;
  Scores scores{};  // The base has only a loss.
};

struct CompareResult {
  std::vector<ComparedModel> models;          // The base comes first.
  std::vector<std::filesystem::path> inputs;  // Which the reports must not replace.
};

CompareResult compare_models(const CompareOptions& options, Monitor& monitor);

}  // namespace tileq
