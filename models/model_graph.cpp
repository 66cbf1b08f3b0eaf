#include "models/model_graph.h"

#include "models/architecture.h"
#include "models/blocks/builder.h"

namespace tileq {
namespace {

Graph assemble(Builder& net) {
  const Architecture& architecture = *net.shape.architecture;
  net.residual = architecture.embed(net);
  const std::vector<Layer> layers = architecture.layers(net.shape, net.keys);
  for (const Layer& layer : layers) net.prepare_angles(layer);
  for (const Layer& layer : layers) {
    net.begin_layer(layer);
    architecture.add_layer(net);
  }
  net.end_layers();
  architecture.logits(net);
  net.refuse_unused_tensors();
  return std::move(net.graph);
}

// Keys that change what llama.cpp computes, in ways that the graph cannot follow.
void refuse_unrunnable(const Metadata& metadata) {
  const Hyperparameters shape = Hyperparameters::read(metadata);
  if (!shape.causal) {
    fail("the model is not causal (", shape.key("attention.causal"),
         ", or is_causal in config.json, is false), so tileq can quantize it but not run it");
  }
  if (const std::string key = shape.key("expert_group_count");
      shape.experts > 0 && metadata.integer(key, 0, kMaxExperts, 0) > shape.routing.groups) {
    fail("key ", key, ": choosing experts by groups is not supported in this architecture");
  }
  if (metadata.find("prism.hadamard.version") != nullptr) {
    fail("key prism.hadamard.version: weights that need rotated activations are not supported");
  }
}

}  // namespace

Graph build_model_graph(const ModelData& model, int64_t context, const Watcher& watcher) {
  refuse_unrunnable(model.metadata);
  Builder net(model, Builder::Purpose::kRun, context, watcher);
  return assemble(net);
}

bool can_run(const ModelData& model) {
  try {
    build_model_graph(model);
    return true;
  } catch (const Error&) {
    return false;
  }
}

void check_tensors(const ModelData& model) {
  Builder net(model, Builder::Purpose::kCheck);
  assemble(net);
}

std::set<std::string> matrices_in_use(const ModelData& model) {
  Builder net(model, Builder::Purpose::kCheck);
  const Graph graph = assemble(net);
  std::set<std::string> names;
  for (const Node& node : graph.nodes()) {
    const Tensor* used = weights_of(node.op);
    const Tensor* stored = used == nullptr ? nullptr : model.find(used->name);
    if (stored != nullptr && stored->weights() == used->weights()) names.insert(used->name);
  }
  return names;
}

ModelData needed_tensors(const Metadata& keys, int64_t vocabulary) {
  ModelData model;
  model.metadata = keys;
  const int64_t width = Hyperparameters::read(keys).width;
  for (const char* name : {"token_embd.weight", "output.weight"})
    model.add(stand_in(name, {width, vocabulary}));
  Builder net(model, Builder::Purpose::kList);
  assemble(net);
  for (const Tensor& tensor : net.stand_ins()) model.add(tensor);
  return model;
}

}  // namespace tileq
