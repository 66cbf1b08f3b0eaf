// What Qwen3-Next and Qwen3.5 share. Most layers have a gated delta net, the rest have gated
// attention, and any experts include a shared one with a gate.
#pragma once

#include "models/architecture.h"
#include "models/blocks/delta_net.h"
#include "models/checkpoint/config.h"

namespace tileq {

// All but the experts. It warns if ik_llama.cpp, which follows `full_attention_interval` only for
// some of these architectures, would expect other kinds of layer.
void parse_hybrid(const Json& json, const Defaults& defaults, bool ik_reads_interval,
                  Config& config);
void parse_hybrid_experts(const Json& json, int64_t experts, int64_t used, Config& config);

// Refuses a tensor that a Reshape would read beyond.
void expect_rows(const Tensor& tensor, int64_t rows);
// ssm_a from A_log.
Tensor decay_rates(const Tensor& logarithms, const Layer& layer);

class QwenHybrid : public Architecture {
 public:
  using Architecture::Architecture;

  TensorNames tensor_names() const override;
  Modules modules(const Layer& layer) const override;
  void write_keys(const Hyperparameters& shape, Metadata& keys) const override;
  void read_keys(const Metadata& keys, Hyperparameters& shape) const override;
  std::vector<Layer> layers(const Hyperparameters& shape, const Metadata& keys) const override;
  void add_layer(Builder& net) const override;
  bool runs_in(Engine engine, const Metadata& keys) const override;
  bool engines_refuse(std::string_view tensor) const override;

 private:
  // Those of a delta net, but for its norms.
  virtual Modules delta_modules() const = 0;
  virtual DeltaGates gates(Builder& net, NodeId x) const = 0;
  // See DeltaHeads::take_turns.
  virtual bool heads_take_turns() const = 0;
};

}  // namespace tileq
