#include "models/checkpoint/modules.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace tileq {

Tensor with_rows(const Tensor& matrix, int64_t rows,
                 std::function<int64_t(int64_t row)> source_of) {
  Tensor chosen = matrix;
  chosen.shape[1] = rows;
  chosen.read_rows = [matrix, source_of = std::move(source_of)](int64_t first, int64_t count,
                                                                uint8_t* out) {
    constexpr int64_t kSlackRows = 512;  // Enough for any head.
    const int64_t stride = matrix.row_bytes();
    // Each read takes the rows that lie close together, and those between them.
    for (const int64_t end = first + count; first < end;) {
      int64_t low = source_of(first);
      int64_t high = low;
      int64_t stop = first + 1;
      for (; stop < end; ++stop) {
        const int64_t next = source_of(stop);
        if (std::max(high, next) - std::min(low, next) > 2 * (stop - first) + kSlackRows) break;
        low = std::min(low, next);
        high = std::max(high, next);
      }
      const std::vector<uint8_t> bytes = matrix.read(low, high + 1 - low);
      for (; first < stop; ++first, out += stride)
        std::memcpy(out, &bytes[(source_of(first) - low) * stride], stride);
    }
  };
  return chosen;
}

Tensor first_half(const Tensor& tensor, const Layer& /*layer*/) {
  if (tensor.rows() % 2 != 0) fail("its ", tensor.rows(), " rows are not two halves");
  return with_rows(tensor, tensor.rows() / 2, std::identity());
}

Tensor second_half(const Tensor& tensor, const Layer& layer) {
  const int64_t half = first_half(tensor, layer).rows();
  return with_rows(tensor, half, [half](int64_t row) { return half + row; });
}

Tensor plus_one(const Tensor& gains, const Layer& /*layer*/) {
  std::vector<float> values = gains.decode(0, gains.rows());
  for (float& value : values) value += 1;
  return tensor_in_memory(gains.name, gains.shape, values);
}

Tensor with_paired_rows(const Tensor& tensor, const Layer& layer) {
  const int64_t head_size = layer.head_size;
  if (head_size % 2 != 0 || tensor.rows() % head_size != 0) {
    fail("its ", tensor.rows(), " rows are not whole heads of ", head_size, " in pairs");
  }
  return with_rows(tensor, tensor.rows(), [head_size](int64_t row) {
    const int64_t within = row % head_size;
    return row - within + within / 2 + within % 2 * head_size / 2;
  });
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

Modules feed_forward_modules(const Layer& layer, std::string_view norm) {
  const Module before = {"post_attention_layernorm", norm};
  if (layer.experts == 0) return joined({{before}, gated_modules()});
  const Modules routed = {before,
                          {"mlp.gate", "ffn_gate_inp", widened},
                          {"mlp.experts.#.gate_proj", "ffn_gate_exps"},
                          {"mlp.experts.#.up_proj", "ffn_up_exps"},
                          {"mlp.experts.#.down_proj", "ffn_down_exps"},
                          {"mlp.experts.#.w1", "ffn_gate_exps"},
                          {"mlp.experts.#.w3", "ffn_up_exps"},
                          {"mlp.experts.#.w2", "ffn_down_exps"},
                          {"mlp.experts.#.gate_up_proj", "ffn_gate_exps", first_half},
                          {"mlp.experts.#.gate_up_proj", "ffn_up_exps", second_half}};
  const Modules bias = {parameter("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
                        parameter("mlp.e_score_correction_bias", "exp_probs_b.bias")};
  const Modules shared = {{"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
                          {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
                          {"mlp.shared_experts.down_proj", "ffn_down_shexp"},
                          {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
                          {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
                          {"mlp.shared_expert.down_proj", "ffn_down_shexp"}};
  return joined({routed, layer.routing.gating == Gating::kSigmoid ? bias : Modules{},
                 layer.shared_feed_forward > 0 ? shared : Modules{}});
}

}  // namespace tileq
