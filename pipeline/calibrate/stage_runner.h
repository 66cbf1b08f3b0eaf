// Takes a whole text through one stage of a model's graph.
#pragma once

#include <map>

#include "ggml/backend.h"
#include "pipeline/evaluate/chunks.h"

namespace tileq {

struct Calibration {
  Chunks text;  // With any BOS in place.
  const Backend& backend;
  int threads = 1;
  Precision precision = Precision::kExact;  // Unless exact, the layers' weights are rounded.
};

// What the stages so far have made of a text. Copies share what is carried.
struct TextRows {
  struct Carried {
    std::vector<float> values;
    bool by_id;  // It has a row for each distinct token, since it depends on nothing else.
  };

  std::vector<float> residual;  // A row for each token. Empty before the first stage.
  std::map<NodeId, std::shared_ptr<const Carried>> carried;
};

// Of a table of embeddings, it loads only the rows that the text looks up.
class StageRunner {
 public:
  StageRunner(const GraphStage& stage, const Calibration& calibration);

  // Turns the earlier stages' rows into this one's. `after_chunk` is called as each chunk is done.
  void advance(TextRows& rows, const std::function<void()>& after_chunk = {});

 private:
  int64_t row_of(const TextRows::Carried& carried, int64_t token) const;
  void append_input(const TextRows& rows, int64_t token, std::vector<float>& input) const;

  const Calibration& calibration_;
  std::vector<GraphStage::Carried> takes_;
  std::vector<GraphStage::Carried> yields_;
  std::vector<NodeId> lasting_;
  int64_t residual_width_;
  bool yields_by_id_;
  std::vector<int32_t> distinct_;  // The text's ids, in order.
  std::vector<int32_t> numbers_;   // For each token, its place among those.
  std::unique_ptr<Program> program_;
};

}  // namespace tileq
