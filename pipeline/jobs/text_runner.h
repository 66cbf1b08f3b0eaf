// Runs a model over a text. If the model fits in memory it is loaded whole, and otherwise the text
// sweeps through it part by part. The ranks take the chunks in turn.
#pragma once

#include "pipeline/jobs/resources.h"
#include "pipeline/sweep/part_runner.h"

namespace tileq {

struct RunnerSetup {
  std::string path;  // For messages.
  TextBatches text;
  int64_t other_bytes = 0;  // What the job will hold besides.
  Watcher watcher{};
  std::string role{};  // It keeps apart the rows of two runners of one model.
};

// A sweep's stages, for a job that keeps something of each.
struct StageCalls {
  int64_t reusable = 0;                           // How many of an earlier run may be reused.
  std::function<void(int64_t stages)> reused{};   // How many are.
  std::function<void(int64_t stage)> finished{};  // All ranks have; its input is still there.

  static StageCalls resuming(bool resume) { return {resume ? INT64_MAX : 0}; }
};

// Every rank must call the functions that are not const, but for evaluate().
class TextRunner {
 public:
  // Loads nothing yet. It keeps references to the model and the monitor.
  TextRunner(const ModelData& model, RunnerSetup setup, const RunOptions& run, Monitor& monitor);
  TextRunner(const TextRunner&) = delete;
  TextRunner& operator=(const TextRunner&) = delete;

  // It stands for the model, the text and how it is computed.
  const std::string& name() const { return name_; }
  bool is_layerwise() const { return is_layerwise_; }
  int64_t vocabulary() const { return graph_.nodes().back().width; }
  const Graph& head() const { return parts_.head().graph; }

  // Without the time, which takes samples.
  Estimate needs() const;
  // With `softmaxes` for each scored token, and as many products with the head.
  double seconds(int softmaxes) const;
  // Call it before the work. If the model does not fit in memory, only the sweep finds damage.
  void refuse_damage();
  // For a result that is taken from elsewhere, without a sweep.
  void check_unread() { checksums_.check_rest(); }

  // Takes the chunks from `first` through all but the head. The folder must outlive the runner.
  void run_layers(WorkFolder& folder, int64_t first, const StageCalls& calls);
  // After that, of a chunk's outputs. Any thread may call it.
  std::vector<float> states(int64_t chunk) const;

  // Makes the chunks from `first` ready for evaluate().
  void start(WorkFolder& folder, int64_t first, const StageCalls& calls);
  void evaluate(int64_t chunk, const Context::OnLogits& on_logits);
  // Frees the weights.
  void stop();
  // Frees the disk.
  void drop_rows();

 private:
  std::vector<int64_t> own_chunks(int64_t first) const;
  int64_t part_bytes(const GraphPart& part) const;
  GraphParts cut();
  void run_whole_layers(TextRows& rows, const std::vector<int64_t>& chunks, bool resume);
  void sweep(TextRows& rows, const std::vector<int64_t>& chunks, const StageCalls& calls);

  const ModelData& model_;
  RunnerSetup setup_;
  RunOptions run_;
  Monitor& monitor_;
  MemoryCap cap_;
  Graph graph_;
  int64_t whole_bytes_;
  bool is_layerwise_;
  GraphParts parts_;
  std::string name_;
  LateChecksums checksums_;
  std::unique_ptr<TextRows> rows_;
  std::unique_ptr<Context> whole_;
  std::unique_ptr<PartRunner> head_;
};

}  // namespace tileq
