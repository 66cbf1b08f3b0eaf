// The job that collects an importance matrix, or merges several.
#pragma once

#include "pipeline/jobs/scoring.h"

namespace tileq {

struct ImatrixOptions {
  std::string model{};
  std::string output = "imatrix.dat";
  std::string form{};                  // Empty to go by the name.
  std::vector<std::string> earlier{};  // To merge in.
  ChunkOptions chunks{};               // Without a text, the job only merges.
  int64_t first_chunk = 0;
  bool resume = false;
  bool process_output = false;
  bool no_perplexity = false;
  int64_t save_every = 10;
  int64_t copy_every = 0;
  bool parse_special = false;
  RunOptions run{};
  bool dry_run = false;
};

void list_options(OptionList& list, ImatrixOptions& options);

struct ImatrixResult {
  std::string file;
  int64_t entries = 0;
  int64_t chunks = 0;                  // With those that were merged in.
  int64_t reused = 0;                  // Chunks.
  Mean loss{};                         // Of the chunks that this call ran.
  std::optional<Estimate> estimate{};  // All that a dry run gives.
};

// An older output stays until the new one is whole.
ImatrixResult make_imatrix(const ImatrixOptions& options, Monitor& monitor);

}  // namespace tileq
