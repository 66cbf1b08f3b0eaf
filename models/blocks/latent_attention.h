// DeepSeek's attention, in which one short latent stands for all the heads' keys and values.
#pragma once

#include "models/blocks/blocks.h"

namespace tileq {

// Those that Layer lacks. Its head size is that of a query, whose last values RoPE turns.
struct LatentSizes {
  int64_t query_rank;  // 0 if one matrix makes the queries.
  int64_t latent;
  int64_t value;
  float epsilon;  // Of the two norms inside.
  Pairs pairs;
  // Whether attn_k_b and attn_v_b have an axis of heads. If not, a file may have attn_kv_b alone.
  bool is_stacked;
};

// From the normed input to the product with attn_output.
NodeId latent_attention(Builder& net, const LatentSizes& sizes, NodeId x);

// These make attn_k_b and attn_v_b of the one matrix that has each head's key rows and then its
// value rows.
Tensor key_stack(const Tensor& both, const Layer& layer);
Tensor value_stack(const Tensor& both, const Layer& layer);

}  // namespace tileq
