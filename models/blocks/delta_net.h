// The gated delta net, which takes the place of attention in a recurrent layer.
#pragma once

#include "models/blocks/builder.h"

namespace tileq {

// The inputs of op::DeltaRule that have a value for each head.
struct DeltaGates {
  NodeId forgetting;
  NodeId writing;
};

// By ssm_alpha and ssm_beta, or by ssm_beta_alpha.
DeltaGates project_gates(Builder& net, NodeId x);
// By ssm_ba, which has the rows of both for each key head in turn.
DeltaGates project_grouped_gates(Builder& net, NodeId x);

// Up to and including ssm_out. It takes attn_qkv and attn_gate, or attn_qkv_gate, or ssm_in.
NodeId delta_net(Builder& net, NodeId x, const DeltaGates& gates);

}  // namespace tileq
