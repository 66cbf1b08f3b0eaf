#pragma once

#include <set>

#include "pipeline/sweep/parts.h"
#include "pipeline/work_folder.h"

namespace tileq {

// What parts have made of a text: a file for each node and batch. They stay until the stage that
// last reads them is finished, so a sweep can always go on from the start of a stage.
class TextRows {
 public:
  // The folder must outlive it. `name` stands for the model, the text and how it is computed.
  TextRows(WorkFolder& folder, const std::string& name) : folder_(&folder), start_(name + '.') {}

  // The results of experts have a file for each group, named by its first expert.
  void put(NodeId id, int64_t batch, std::span<const float> values, int64_t group = 0);
  std::vector<float> get(NodeId id, int64_t batch, int64_t group = 0) const;
  // Whether the file is there and whole.
  bool has(NodeId id, int64_t batch) const;

  // Rows of another name, which are the same as these but for the nodes `own` and any that they are
  // given. This object must outlive them.
  TextRows variant(const std::string& name, std::set<NodeId> own = {}) const;
  const std::set<NodeId>& own_nodes() const { return own_; }

  // Whether the stage's inputs are there for all these batches.
  bool has_reached(const GraphParts& parts, std::span<const int64_t> batches, int64_t stage) const;
  // The latest such stage, up to `last`.
  int64_t stage_reached(const GraphParts& parts, std::span<const int64_t> batches,
                        int64_t last) const;
  // Removes what only earlier stages read.
  void drop_before(const GraphParts& parts, int64_t stage);
  void drop_all();

 private:
  std::string name_of(NodeId id, int64_t batch, int64_t group) const;

  WorkFolder* folder_;
  std::string start_;
  const TextRows* original_ = nullptr;
  std::set<NodeId> own_;
};

}  // namespace tileq
