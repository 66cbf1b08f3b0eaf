// A base for KL divergence that holds a model's final hidden states, in place of its logits. It is
// a GGUF file, and needs the head of that model, which it names:
//
//   general.type           "hidden states"
//   tileq.states.model     the model's path, or its name on the hub
//   tileq.states.rows      its sampled_hash
//   tileq.states.head      the checksum of its output matrix
//   tileq.states.overrides the keys that were overridden, if any
//   tileq.states.settings  how it was run, in words
//   tileq.states.context   tokens in a chunk
//   tileq.states.tokens    the text
//   the tensor "states"    F16, with a row for each scored token
#pragma once

#include "pipeline/evaluate/baseline.h"

namespace tileq {

bool is_states_file(const std::filesystem::path& path);
int64_t states_file_bytes(const Chunks& chunks, int64_t width);

struct StatesOrigin {
  std::string model_path;
  std::vector<std::string> overrides;
  std::string settings;
};

// The model's files are spared.
void write_states_file(const std::filesystem::path& path, const Chunks& chunks,
                       const ChunkStates& states, const ModelData& model,
                       const StatesOrigin& origin);

class StatesFile {
 public:
  // Refuses one that is damaged.
  explicit StatesFile(const std::filesystem::path& path);

  const Chunks& chunks() const { return chunks_; }
  const StatesOrigin& origin() const { return origin_; }
  // Refuses any model but the one that the states are of.
  void check_model(const ModelData& model) const;
  // It keeps the file open.
  ChunkStates states() const;

 private:
  std::string path_;
  ModelData file_;
  Chunks chunks_;
  StatesOrigin origin_;
};

}  // namespace tileq
