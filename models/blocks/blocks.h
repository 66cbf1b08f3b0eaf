// The parts that architectures share. Each adds nodes to `net.graph`, goes by the settings in
// `net.layer`, and takes its tensors under their usual GGUF names. A bias counts wherever the file
// has one.
#pragma once

#include <string_view>

#include "models/blocks/builder.h"

namespace tileq {

// embeddings.cpp

NodeId token_embeddings(Builder& net);
NodeId position_embeddings(Builder& net);
// By the output matrix, or else by the embeddings. `x` is where the layers' stages end.
NodeId output_logits(Builder& net, NodeId x);

// layer_inputs.cpp

// Makes `net.layer_inputs`, of `length` values each, from per_layer_token_embd and the embeddings.
void prepare_layer_inputs(Builder& net, NodeId embeddings, int64_t length);
// The layer's input, under a gate from `x`, in the model's width. It comes after needed_rows.
NodeId gated_layer_input(Builder& net, NodeId x);

// norms.cpp

NodeId rms_norm(Builder& net, std::string_view stem, NodeId x);
// Of each head on its own.
NodeId head_norm(Builder& net, std::string_view stem, NodeId x);
// The same, with no gains.
NodeId bare_head_norm(Builder& net, NodeId x);
NodeId layer_norm(Builder& net, std::string_view stem, NodeId x);

// attention.cpp

struct Heads {
  NodeId queries;
  NodeId keys;
  NodeId values;
};
// Both take attn_qkv, or attn_q, attn_k and attn_v. They differ in which they ask for if the file
// has neither.
Heads project_heads(Builder& net, NodeId x, Bias need = Bias::kIfPresent);
Heads project_fused_heads(Builder& net, NodeId x, Bias need = Bias::kIfPresent);
// For an attn_q that makes more than the queries.
Heads project_heads(Builder& net, NodeId x, int64_t query_width, Bias need = Bias::kIfPresent);

// Which of a head's values RoPE turns together.
enum class Pairs { kHalves, kAdjacent };
NodeId rotate(Builder& net, NodeId x, Pairs pairs = Pairs::kHalves);

// Attention, with attn_sinks if the file has them.
NodeId attention(Builder& net, const Heads& heads);
// In the last layer, `x` and `net.residual` keep only the rows of the tokens that have outputs.
// It is called once in a layer, when its state has seen every token.
NodeId needed_rows(Builder& net, NodeId x);
// Those two, and attn_output.
NodeId attend(Builder& net, const Heads& heads);
// The same, over the keys and values of the layer `lender`.
NodeId attend_over(Builder& net, int64_t lender, NodeId queries);

// feed_forward.cpp

// SwiGLU, in one set of matrices or in the layer's routed and shared experts.
NodeId feed_forward(Builder& net, NodeId x, Bias routing_bias = Bias::kIfPresent);
// The shared experts alone.
NodeId shared_experts(Builder& net, NodeId x);
// The gate is the first half of ffn_up.
NodeId fused_feed_forward(Builder& net, NodeId x);
// GELU(ffn_gate) * ffn_up. Beside experts, it has the length of shared ones.
NodeId gelu_gated_feed_forward(Builder& net, NodeId x);
// GELU, without a gate.
NodeId plain_feed_forward(Builder& net, NodeId x);

// experts.cpp

// By ffn_gate_inp.
NodeId router_scores(Builder& net, NodeId x);
// By those, the layer's rule, and the bias exp_probs_b.
NodeId choose_experts(Builder& net, NodeId x, Bias need = Bias::kIfPresent);
// The gated feed-forward block in each of a token's experts, summed by their routing weights. It
// takes ffn_gate_up_exps, or ffn_gate_exps and ffn_up_exps.
NodeId routed_experts(Builder& net, NodeId x, NodeId route, op::Map gate = {Function::kSwiglu});
// The same, but the routing weights scale the experts' inputs, and the results are just summed.
NodeId input_weighted_experts(Builder& net, NodeId x, NodeId route);

}  // namespace tileq
