// A family of models. Each is one file in architectures/; see docs/extending/architecture.md.
#pragma once

#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "ggml/graph.h"
#include "models/checkpoint/modules.h"
#include "models/conventions.h"
#include "models/hyperparameters.h"

namespace tileq {

class Builder;
struct Config;

struct ModelType {
  std::string_view name;  // model_type in config.json.
  // Honours each key that changes the maths, or refuses it by name.
  void (*parse)(const nlohmann::json& json, Config& config);
  // Those of its published configs that have no effect, between spaces. Any other key that `parse`
  // does not read is refused.
  std::string_view idle_keys{};
};

class Architecture : public Conventions {
 public:
  using Conventions::Conventions;

  // From a Hugging Face folder.
  virtual std::vector<ModelType> model_types() const = 0;
  virtual TensorNames tensor_names() const { return {}; }
  // Those that such a layer has, in the order of the GGUF file.
  virtual Modules modules(const Layer& layer) const = 0;
  // As TensorNames::ignored, but in such a layer alone.
  virtual std::vector<std::string_view> ignored_in(const Layer& /*layer*/) const { return {}; }
  // Whether experts whose gates a checkpoint holds apart go into ffn_gate_up_exps all the same.
  virtual bool fuses_expert_gates() const { return false; }

  // To and from GGUF's keys.
  virtual void write_keys(const Hyperparameters& shape, Metadata& keys) const = 0;
  virtual void read_keys(const Metadata& keys, Hyperparameters& shape) const = 0;
  // The settings of each layer. By default they are those of `shape`.
  virtual std::vector<Layer> layers(const Hyperparameters& shape, const Metadata& keys) const;

  // The graph. By default it starts at the tokens' embeddings, and ends with an RMS norm and the
  // output matrix. A layer reads `net.residual`, and adds to it.
  virtual NodeId embed(Builder& net) const;
  virtual void add_layer(Builder& net) const = 0;
  virtual NodeId logits(Builder& net) const;

  // The keys of a few layers of a real model, for `speed-model`. Most architectures leave it empty.
  virtual void write_speed_keys(Metadata& /*keys*/) const {}
};

// Those that tileq converts and runs.
std::span<const Architecture* const> all_architectures();
// Those that it only quantizes, but whose mixes or engines are not the usual ones.
std::span<const Conventions* const> other_conventions();

// Whether a config key that it does not read only draws a warning. That is so for the first
// architectures, whose folders have always been converted whatever else their configs held.
bool tolerates_unread_keys(const Architecture& architecture);
// Of the speed model that is made unless another is named.
const Architecture& usual_speed_architecture(bool with_experts);

// Refuses an unknown one, listing the known.
const Architecture& architecture_named(std::string_view name);
std::pair<const Architecture*, ModelType> model_type_named(std::string_view name);
// Null for an unknown model_type.
const Architecture* find_architecture_for(std::string_view model_type);

}  // namespace tileq
