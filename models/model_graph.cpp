#include "models/model_graph.h"

#include <cstring>
#include <deque>
#include <set>

#include "models/architecture.h"
#include "models/rope.h"

namespace tileq {
namespace {

using Positions = Architecture::Positions;

Tensor zeros_like(const Tensor& tensor) {
  return {tensor.name, &format_named("F32"), tensor.shape,
          [row_bytes = tensor.columns() * sizeof(float)](int64_t /*first*/, int64_t count,
                                                         uint8_t* out) {
            std::memset(out, 0, count * row_bytes);
          }};
}

class ModelGraphBuilder {
 public:
  ModelGraphBuilder(const ModelData& model, const Watcher& watcher)
      : model_(model),
        watcher_(watcher),
        shape_(Hyperparameters::read(model.metadata)),
        architecture_(*shape_.architecture) {}

  Graph build(int64_t context) && {
    const int64_t vocabulary = model_.tensor("token_embd.weight").rows();
    const Tensor* embeddings = tensor("token_embd.weight", shape_.width, vocabulary);
    NodeId x = graph_.embed({embeddings});
    if (architecture_.positions == Positions::kLearned) {
      x = graph_.add(
          x, graph_.embed({tensor("position_embd.weight", shape_.width, shape_.context), true}));
    } else {
      op::Angles angles = rope_angles(shape_, context, rope_divisors(context));
      angles_ = graph_.angles(std::move(angles.frequencies), angles.magnitude);
    }
    for (int64_t layer = 0; layer < shape_.layers; ++layer) {
      graph_.begin_layer(x);
      const std::string prefix = concat("blk.", layer, '.');
      NodeId attended =
          attention(prefix, norm(prefix + "attn_norm", x, shape_.width), shape_.window_of(layer));
      // Once the last keys and values are stored, only the tokens with outputs matter.
      if (layer == shape_.layers - 1) {
        attended = graph_.output_rows(attended);
        x = graph_.output_rows(x);
      }
      x = graph_.add(x, linear(prefix + "attn_output", attended, shape_.width));
      x = graph_.add(x, feed_forward(prefix, norm(prefix + "ffn_norm", x, shape_.width)));
    }
    x = norm("output_norm", x, shape_.width);
    graph_.end_layers(x);
    const Tensor* output =
        has("output.weight") ? tensor("output.weight", shape_.width, vocabulary) : embeddings;
    matmul({.matrix = output, .bias = bias("output", vocabulary, false), .sensitive = true}, x);
    for (const Tensor& each : model_.tensors()) {
      if (!used_.contains(&each)) {
        fail("tensor ", each.name, " has no place in this ", architecture_.name, " model");
      }
    }
    return std::move(graph_);
  }

  void check() && {
    only_checking_ = true;
    std::move(*this).build(1);
  }

 private:
  bool has(const std::string& name) const { return model_.find(name) != nullptr; }

  const Tensor* tensor(const std::string& name, int64_t columns, int64_t rows = 1,
                       int64_t matrices = 1) {
    const Tensor& found = model_.tensor(name);
    if (!only_checking_) found.check_decodable();
    if (found.columns() != columns || found.matrix_rows() != rows || found.matrices() != matrices) {
      fail("tensor ", name, " is ", shape_text(found.shape), ", but the model's settings call for ",
           columns, rows * matrices == 1 ? "" : concat(" x ", rows),
           matrices == 1 ? "" : concat(" x ", matrices));
    }
    used_.insert(&found);
    return found.format->is_foreign ? &stand_ins_.emplace_back(zeros_like(found)) : &found;
  }

  const Tensor* bias(const std::string& stem, int64_t length, bool required) {
    return required || has(stem + ".bias") ? tensor(stem + ".bias", length) : nullptr;
  }

  NodeId norm(const std::string& stem, NodeId x, int64_t length) {
    const Tensor* gain = tensor(stem + ".weight", length);
    return graph_.norm({gain, bias(stem, length, architecture_.layer_norm),
                        static_cast<float>(shape_.epsilon), architecture_.layer_norm},
                       x);
  }

  void watch(const Tensor& matrix, NodeId x, std::optional<NodeId> route = {}) {
    if (const auto wanted = watcher_
                                ? watcher_(matrix, {x, route ? graph_.experts_used(*route) : 0})
                                : std::nullopt)
      graph_.watch(*wanted, x, route);
  }

  NodeId matmul(const op::Matmul& product, NodeId x) {
    watch(*product.matrix, x);
    return graph_.matmul(product, x);
  }

  NodeId linear(const std::string& stem, NodeId x, int64_t rows, bool needs_bias = false) {
    const Tensor* matrix = tensor(stem + ".weight", graph_.width(x), rows);
    return matmul({matrix, bias(stem, rows, needs_bias)}, x);
  }

  std::vector<float> positive_vector(const std::string& name) {
    std::vector<float> divisors = finite_vector(tensor(name, shape_.rope_pairs()));
    for (const float divisor : divisors) {
      if (divisor <= 0) fail("tensor ", name, " holds ", divisor, ", but must be positive");
    }
    return divisors;
  }

  // One set serves the whole run, since keys in the cache cannot be turned again.
  std::vector<float> long_rope_divisors(int64_t context) {
    const auto short_factors = positive_vector("rope_factors_short.weight");
    const auto long_factors = positive_vector("rope_factors_long.weight");
    if (shape_.original_context == 0) {
      fail("LongRoPE needs the key ", architecture_.name, ".rope.scaling.original_context_length");
    }
    return context > shape_.original_context ? long_factors : short_factors;
  }

  std::vector<float> rope_divisors(int64_t context) {
    if (has("rope_factors_long.weight") || has("rope_factors_short.weight") ||
        shape_.rope_scaling == RopeScaling::kLongRope) {
      return long_rope_divisors(context);
    }
    return has("rope_freqs.weight") ? positive_vector("rope_freqs.weight")
                                    : std::vector<float>(shape_.rope_pairs(), 1);
  }

  NodeId position_heads(const std::string& norm_stem, NodeId x) {
    if (architecture_.needs_qk_norm) x = norm(norm_stem, x, shape_.head_size);
    if (architecture_.positions == Positions::kLearned) return x;
    return graph_.rope({architecture_.positions == Positions::kRopeAdjacent, shape_.head_size}, x,
                       angles_);
  }

  NodeId attention(const std::string& prefix, NodeId x, int64_t window) {
    const int64_t query_width = shape_.heads * shape_.head_size;
    const int64_t key_width = shape_.kv_heads * shape_.head_size;
    NodeId queries = 0;
    NodeId keys = 0;
    NodeId values = 0;
    if (has(prefix + "attn_qkv.weight") ||
        (architecture_.fused_qkv && !has(prefix + "attn_q.weight"))) {
      const NodeId all =
          linear(prefix + "attn_qkv", x, query_width + 2 * key_width, architecture_.needs_qkv_bias);
      queries = graph_.columns({0, query_width}, all);
      keys = graph_.columns({query_width, key_width}, all);
      values = graph_.columns({query_width + key_width, key_width}, all);
    } else {
      queries = linear(prefix + "attn_q", x, query_width, architecture_.needs_qkv_bias);
      keys = linear(prefix + "attn_k", x, key_width, architecture_.needs_qkv_bias);
      values = linear(prefix + "attn_v", x, key_width, architecture_.needs_qkv_bias);
    }
    queries = position_heads(prefix + "attn_q_norm", queries);
    keys = position_heads(prefix + "attn_k_norm", keys);
    return graph_.attention({shape_.head_size, window}, queries, keys, values);
  }

  NodeId hidden_units(const std::string& prefix, NodeId x) {
    const int64_t units = shape_.feed_forward;
    if (architecture_.fused_gate && !has(prefix + "ffn_gate.weight")) {
      const NodeId both = linear(prefix + "ffn_up", x, 2 * units);
      const NodeId gate = graph_.columns({0, units}, both);
      return graph_.swiglu(gate, graph_.columns({units, units}, both));
    }
    const NodeId up = linear(prefix + "ffn_up", x, units);
    return architecture_.gated ? graph_.swiglu(linear(prefix + "ffn_gate", x, units), up)
                               : graph_.gelu(up);
  }

  NodeId mixture(const std::string& prefix, NodeId x) {
    if (has(prefix + "ffn_gate.0.weight")) {
      fail(
          "each expert has tensors of its own, as in GGUF files from before April 2024; convert "
          "the model again");
    }
    const Tensor* router = tensor(prefix + "ffn_gate_inp.weight", shape_.width, shape_.experts);
    const NodeId route =
        graph_.route({shape_.experts_used}, matmul({.matrix = router, .sensitive = true}, x));
    const auto experts = [&](const char* name, NodeId input, int64_t columns, int64_t rows) {
      const Tensor* stack = tensor(prefix + name, columns, rows, shape_.experts);
      watch(*stack, input, route);
      return graph_.experts({stack}, input, route);
    };
    const NodeId up = experts("ffn_up_exps.weight", x, shape_.width, shape_.feed_forward);
    const NodeId gate = experts("ffn_gate_exps.weight", x, shape_.width, shape_.feed_forward);
    const NodeId hidden = graph_.swiglu(gate, up);
    return graph_.blend(experts("ffn_down_exps.weight", hidden, shape_.feed_forward, shape_.width),
                        route);
  }

  NodeId feed_forward(const std::string& prefix, NodeId x) {
    if (shape_.experts > 0) return mixture(prefix, x);
    return linear(prefix + "ffn_down", hidden_units(prefix, x), shape_.width);
  }

  const ModelData& model_;
  const Watcher& watcher_;
  Hyperparameters shape_;
  const Architecture& architecture_;
  Graph graph_;
  NodeId angles_ = 0;
  std::set<const Tensor*> used_;
  bool only_checking_ = false;
  std::deque<Tensor> stand_ins_;  // For tensors that cannot be decoded, while checking.
};

// Keys that change what llama.cpp computes, in ways that the graph cannot follow.
void refuse_unrunnable(const Metadata& metadata) {
  const Hyperparameters shape = Hyperparameters::read(metadata);
  if (!shape.causal) {
    fail("the model is not causal (", shape.key("attention.causal"),
         ", or is_causal in config.json, is false), so tileq can quantize it but not run it");
  }
  if (const std::string key = shape.key("expert_group_count");
      shape.experts > 0 && metadata.integer(key, 0, kMaxExperts, 0) > 1) {
    fail("key ", key, ": choosing experts by groups is not supported");
  }
  if (metadata.find("prism.hadamard.version") != nullptr) {
    fail("key prism.hadamard.version: weights that need rotated activations are not supported");
  }
}

}  // namespace

Graph build_model_graph(const ModelData& model, int64_t context, const Watcher& watcher) {
  refuse_unrunnable(model.metadata);
  return ModelGraphBuilder(model, watcher).build(context);
}

void check_tensors(const ModelData& model) { ModelGraphBuilder(model, {}).check(); }

}  // namespace tileq
