// The job that makes several quants of one model, and measures them.
#pragma once

#include "pipeline/jobs/compare.h"
#include "pipeline/jobs/quantize.h"

namespace tileq {

// Its `output` is the folder, and its `type` serves the rungs that name none.
struct LadderOptions : QuantizeOptions {
  std::vector<std::string> rungs{};
  std::string name{};
  std::string repository{};
  std::string text{};  // To measure on.
  int64_t text_context = 512;
  int64_t text_chunks = 16;
  std::vector<std::string> others{};
  // Names in the folder that the caller will write from the result, as in CompareOptions.
  std::vector<std::string> reports{};
};

void list_options(OptionList& list, LadderOptions& options);

struct LadderResult {
  std::string name;
  std::string repository;  // Of the source on the hub, if that is known.
  Metadata keys;           // The source's general.* keys.
  std::string command;     // With no folders in it.
  std::vector<QuantizeResult> rungs;
  int64_t calibration_tokens = 0;
  CompareResult comparison{};  // The base, the others' files, and the rungs. Empty after a dry run.
};

// Each file has the tensors that quantize_model gives. Whatever an earlier run finished in the
// folder is reused: tensors, files, sensitivities and scores.
LadderResult make_ladder(const LadderOptions& options, Monitor& monitor);

}  // namespace tileq
