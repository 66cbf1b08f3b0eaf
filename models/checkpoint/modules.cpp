#include "models/checkpoint/modules.h"

#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"

namespace tileq {

Tensor with_paired_rows(const Tensor& tensor, const Layer& layer) {
  const int64_t head_size = layer.head_size;
  if (head_size % 2 != 0 || tensor.rows() % head_size != 0) {
    fail("its ", tensor.rows(), " rows are not whole heads of ", head_size, " in pairs");
  }
  Tensor paired = tensor;
  paired.read_rows = [=, stride = tensor.row_bytes()](int64_t first, int64_t count, uint8_t* out) {
    const int64_t start = first / head_size * head_size;
    const auto heads = tensor.read(start, round_up(first + count, head_size) - start);
    for (int64_t r = first; r < first + count; ++r) {
      const int64_t within = r % head_size;
      const int64_t source = r - within - start + within / 2 + within % 2 * head_size / 2;
      std::memcpy(out + (r - first) * stride, &heads[source * stride], stride);
    }
  };
  return paired;
}

Tensor widened(const Tensor& tensor, const Layer& /*layer*/) {
  if (tensor.format->is_coded()) return tensor;
  return tensor_in_memory(tensor.name, tensor.shape, tensor.decode(0, tensor.rows()));
}

Modules joined(std::initializer_list<Modules> parts) {
  Modules all;
  for (const Modules& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

Modules attention_modules(const Modules& between, Reshape queries_and_keys) {
  return joined({{{"input_layernorm", "attn_norm"},
                  {"self_attn.q_proj", "attn_q", queries_and_keys},
                  {"self_attn.k_proj", "attn_k", queries_and_keys},
                  {"self_attn.v_proj", "attn_v"}},
                 between,
                 {Module{"self_attn.o_proj", "attn_output"}}});
}

Modules head_norm_modules(Reshape reshape) {
  return {{"self_attn.q_norm", "attn_q_norm", reshape},
          {"self_attn.k_norm", "attn_k_norm", reshape}};
}

Modules gated_modules() {
  return {{"mlp.gate_proj", "ffn_gate"}, {"mlp.up_proj", "ffn_up"}, {"mlp.down_proj", "ffn_down"}};
}

Modules feed_forward_modules(const Layer& layer) {
  const Module norm = {"post_attention_layernorm", "ffn_norm"};
  if (layer.experts == 0) return joined({{norm}, gated_modules()});
  return {norm,
          {"mlp.gate", "ffn_gate_inp", widened},
          {"mlp.experts.#.gate_proj", "ffn_gate_exps"},
          {"mlp.experts.#.up_proj", "ffn_up_exps"},
          {"mlp.experts.#.down_proj", "ffn_down_exps"},
          {"mlp.experts.#.w1", "ffn_gate_exps"},
          {"mlp.experts.#.w3", "ffn_up_exps"},
          {"mlp.experts.#.w2", "ffn_down_exps"},
          {"block_sparse_moe.gate", "ffn_gate_inp", widened},
          {"block_sparse_moe.experts.#.w1", "ffn_gate_exps"},
          {"block_sparse_moe.experts.#.w3", "ffn_up_exps"},
          {"block_sparse_moe.experts.#.w2", "ffn_down_exps"},
          {"block_sparse_moe.experts.#.gate_proj", "ffn_gate_exps"},
          {"block_sparse_moe.experts.#.up_proj", "ffn_up_exps"},
          {"block_sparse_moe.experts.#.down_proj", "ffn_down_exps"}};
}

}  // namespace tileq
