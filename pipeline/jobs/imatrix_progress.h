// What an unfinished imatrix keeps for --resume: whole chunks, or else whole layers.
#pragma once

#include "pipeline/calibrate/imatrix.h"
#include "pipeline/jobs/imatrix.h"
#include "pipeline/jobs/text_runner.h"

namespace tileq {

// A model is one slip of the hand away.
void refuse_other_than_imatrix(const std::string& path);

// Ranks::reduce, for the sums and the counts.
void reduce(Imatrix& imatrix, Ranks& ranks);

// Keeps the chunks that are done beside the output, so that an older imatrix stays until the end.
// That file is an imatrix of this job's chunks alone, with their fingerprint as its dataset. Only
// the first rank reads or writes it.
class SavedChunks {
 public:
  // It keeps references to the options, the model and the chunks.
  SavedChunks(const ImatrixOptions& options, const ModelData& data,
              std::span<const std::filesystem::path> inputs, const Chunks& chunks,
              Monitor& monitor);

  // `own` is what this run has collected.
  void set(const Imatrix& own);
  const Imatrix& done() const { return done_; }

  // Any thread may call it. It returns advice for going on.
  std::string save() const;
  void remove();

 private:
  std::string fingerprint(int64_t chunks) const;

  const ImatrixOptions& options_;
  const ModelData& data_;
  const Chunks& chunks_;
  std::string path_;
  Imatrix resumed_;
  Imatrix done_;
};

// Keeps each stage's entries in the work folder, as a sweep finishes it.
class SavedLayers {
 public:
  // It keeps references to the folder, the imatrix and the ranks.
  SavedLayers(WorkFolder& folder, const std::string& name, Imatrix& imatrix, Ranks& ranks)
      : folder_(folder), start_(name + "-sums."), imatrix_(imatrix), ranks_(ranks) {}

  // Every rank must call it. The result refers to this object.
  StageCalls calls(bool resume);

 private:
  void save(int64_t stage);
  void load(int64_t stages);

  WorkFolder& folder_;
  std::string start_;
  Imatrix& imatrix_;
  Ranks& ranks_;
  std::set<std::string> saved_;
};

}  // namespace tileq
