// The job that measures quants against their base model.
#pragma once

#include "pipeline/jobs/scoring.h"
#include "pipeline/jobs/text_runner.h"

namespace tileq {

struct CompareOptions {
  std::string base{};
  std::vector<std::string> quants{};  // Each is a path, or MAKER=PATH.
  ChunkOptions chunks{};
  RunOptions run{.precision = "exact"};
  std::string score_file{};
  // Files that the caller will write from the result. One that could not or should not be written
  // is refused before the long part.
  std::vector<std::string> reports{};
  std::string base_file{};  // Of hidden states. It is read if it exists, and otherwise written.
  bool resume = false;
  bool dry_run = false;
};

void list_options(OptionList& list, CompareOptions& options);

struct ComparedModel {
  std::string name;  // The last part of its path, unless two would be the same.
  int64_t bytes = 0;
  double bits_per_weight = 0;
  std::string maker{};  // With its method, if that is known.
  std::vector<std::string> engines{};
  Summary scores{};
};

struct CompareResult {
  std::vector<ComparedModel> models;          // The base comes first.
  std::vector<std::filesystem::path> inputs;  // Which the reports must not replace.
  std::string text{};                         // The last part of its path.
  int64_t chunks = 0;
  int64_t context = 0;
  std::optional<Estimate> estimate{};  // A dry run gives it in place of the scores.
};

// Whatever can be refused is refused as a model is added, before the long part.
class Comparison {
 public:
  // It adds the base and the quants of `options`, and keeps references to both arguments.
  Comparison(const CompareOptions& options, Monitor& monitor);

  void add(const std::string& quant);
  // Of the models so far, and the text.
  std::vector<std::filesystem::path> inputs() const;
  CompareResult run();

 private:
  struct Entrant {
    std::string path;
    std::string maker;
    ModelData data;
    std::unique_ptr<TextRunner> runner{};
  };

  void enter(Entrant entrant);
  void check_tokens(const Entrant& entrant);
  StatesOrigin base_origin() const;
  void open_base_file();
  std::vector<ComparedModel> describe() const;
  std::string setting_text() const;
  Estimate needs() const;
  const Baseline& baseline(WorkFolder& folder);
  Scores score(const Entrant& quant, WorkFolder& folder);
  void score_all(CompareResult& result, WorkFolder& folder);

  const CompareOptions& options_;
  Monitor& monitor_;
  std::optional<TextInput> input_;
  std::deque<Entrant> entrants_;
  Chunks chunks_;
  std::optional<int32_t> bos_;
  int64_t vocabulary_ = 0;
  ChunkStates kept_states_;    // From the base file.
  std::string base_settings_;  // Of that file. Empty if there is none.
  std::unique_ptr<Baseline> baseline_;
};

CompareResult compare_models(const CompareOptions& options, Monitor& monitor);

}  // namespace tileq
