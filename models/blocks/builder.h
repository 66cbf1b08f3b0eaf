#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "models/hyperparameters.h"
#include "models/model_graph.h"

namespace tileq {

enum class Bias { kIfPresent, kRequired };

// F32 ones, made as they are read.
Tensor stand_in(const std::string& name, std::vector<int64_t> shape);

// A model's graph while it is being built, and the tensors that it is built from. Within a layer,
// names are given without their "blk.N.".
class Builder {
 public:
  enum class Purpose {
    kRun,
    kCheck,  // A tensor that cannot be decoded passes.
    kList,   // A tensor that is missing passes too.
  };
  // `context` is the number of positions that the graph will run with.
  Builder(const ModelData& model, Purpose purpose, int64_t context = 1, Watcher watcher = {});

  const Metadata& keys;
  const Hyperparameters shape;
  Graph graph;
  Layer layer;                           // The one that is being built.
  NodeId residual = 0;                   // What the layers so far have made of the embeddings.
  std::map<int64_t, NodeId> attentions;  // By layer, for those that borrow keys and values.
  std::vector<NodeId> layer_inputs;      // One for each layer, if the model has such.

  void add_to_residual(NodeId x) { residual = graph.add(residual, x); }

  bool has(std::string_view name) const;
  // Refuses one that is missing or of another shape, which is given row length first.
  const Tensor* tensor(std::string_view name, const std::vector<int64_t>& wanted);
  const Tensor* bias(std::string_view stem, int64_t length, Bias need);
  // A vector of one value, such as the gains of a norm that has none.
  const Tensor* constant(int64_t length, float value);
  int64_t vocabulary() const { return model_.tensor("token_embd.weight").rows(); }

  // Every product goes through one of these, so that calibration sees its inputs.
  NodeId matmul(const op::Matmul& product, NodeId x);
  NodeId linear(std::string_view stem, NodeId x, int64_t rows, Bias need = Bias::kIfPresent);
  NodeId experts(const op::Experts& product, NodeId x, NodeId route);
  // Or else this shows it them, where the graph multiplies by another view of the file's matrix.
  void watch(const Tensor& matrix, NodeId x, std::optional<NodeId> route = {});

  // Those of the layer's RoPE. Layers with the same settings share them.
  NodeId angles() const;

  // For the caller that goes through the layers. All angles come before the first.
  void prepare_angles(const Layer& user);
  void begin_layer(const Layer& next);
  void end_layers() { prefix_.clear(); }
  // Those of prediction layers pass.
  void refuse_unused_tensors() const;
  // For the tensors that passed only because of the purpose.
  const std::deque<Tensor>& stand_ins() const { return stand_ins_; }

 private:
  struct Angles {
    Rope rope;
    int64_t head_size;
    NodeId node;
  };

  const Angles* find_angles(const Layer& user) const;
  std::vector<float> rope_divisors(const Rope& rope, int64_t pairs);

  const ModelData& model_;
  Purpose purpose_;
  int64_t context_;
  Watcher watcher_;
  std::string prefix_;
  std::vector<Angles> angles_;
  std::set<const Tensor*> used_;
  std::deque<Tensor> stand_ins_;
};

}  // namespace tileq
