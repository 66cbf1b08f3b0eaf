#include "tools/models/architecture.h"

#include <array>
#include <tuple>

#include "base/arithmetic.h"
#include "ggml/graph.h"

namespace tileq {
namespace {

using Positions = Architecture::Positions;

constexpr std::array kArchitectures = {
    Architecture{.name = "llama",
                 .positions = Positions::kRopeAdjacent,
                 .may_slide = true,
                 .may_have_experts = true},
    Architecture{.name = "qwen2", .positions = Positions::kRopeHalves, .needs_qkv_bias = true},
    Architecture{.name = "qwen3", .positions = Positions::kRopeHalves, .needs_qk_norm = true},
    Architecture{.name = "qwen3moe",
                 .positions = Positions::kRopeHalves,
                 .needs_qk_norm = true,
                 .may_have_experts = true,
                 .sizes_experts = true},
    Architecture{.name = "phi3",
                 .positions = Positions::kRopeHalves,
                 .fused_qkv = true,
                 .fused_gate = true,
                 .may_slide = true},
    Architecture{.name = "gpt2",
                 .positions = Positions::kLearned,
                 .layer_norm = true,
                 .fused_qkv = true,
                 .gated = false},
};

constexpr int64_t kMaxLayers = 4096;

std::string key_of(const Architecture& architecture, std::string_view name) {
  return concat(architecture.name, '.', name);
}

std::string epsilon_key(const Architecture& architecture) {
  return key_of(architecture, architecture.layer_norm ? "attention.layer_norm_epsilon"
                                                      : "attention.layer_norm_rms_epsilon");
}

void read_rope(const Metadata& metadata, Hyperparameters& shape) {
  const auto key = [&](std::string_view name) { return key_of(*shape.architecture, name); };
  const int64_t rotated =
      metadata.integer(key("rope.dimension_count"), 1, kMaxRowWeights, shape.head_size);
  if (rotated > shape.head_size || rotated % 2 != 0) {
    fail("RoPE turns ", rotated, " of a head's ", shape.head_size,
         " values, but needs an even number that fits");
  }
  shape.unrotated = shape.head_size - rotated;
  shape.rope_magnitude = metadata.positive_real(key("rope.scaling.attn_factor"), 1);
  shape.original_context =
      metadata.integer(key("rope.scaling.original_context_length"), 0, kMaxSize, 0);
  shape.rope_base = metadata.positive_real(key("rope.freq_base"), shape.rope_base);
  const std::string scaling = metadata.text(key("rope.scaling.type"), "linear");
  if (scaling == "linear") {
    shape.rope_linear_factor = metadata.positive_real(
        key("rope.scaling.factor"), metadata.positive_real(key("rope.scale_linear"), 1));
  } else if (scaling != "none" && scaling != "longrope") {
    fail("RoPE scaling of the type '", scaling, "' is not supported");
  }
}

}  // namespace

const Architecture& architecture_named(std::string_view name) {
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.name == name) return architecture;
    known += concat(known.empty() ? "" : ", ", architecture.name);
  }
  fail("the architecture '", name, "' is unknown; tileq runs ", known);
}

void Hyperparameters::check_limits() const {
  for (const auto& [what, value, limit] : {std::tuple{"the number of layers", layers, kMaxLayers},
                                           {"the head size", head_size, kMaxHeadSize},
                                           {"the number of experts", experts, kMaxExperts}}) {
    if (value > limit) fail(what, " is ", value, ", above the limit of ", limit);
  }
}

Hyperparameters Hyperparameters::read(const Metadata& metadata) {
  const Architecture& architecture = architecture_named(metadata.text("general.architecture"));
  const auto size = [&](std::string_view name, std::optional<int64_t> fallback = {}) {
    return metadata.integer(key_of(architecture, name), 1, kMaxRowWeights, fallback);
  };

  Hyperparameters shape;
  shape.architecture = &architecture;
  shape.context = metadata.integer(key_of(architecture, "context_length"), 1, kMaxSize);
  shape.width = size("embedding_length");
  shape.layers = metadata.integer(key_of(architecture, "block_count"), 1, kMaxLayers);
  shape.experts = metadata.integer(key_of(architecture, "expert_count"), 0, kMaxExperts, 0);
  if (shape.experts > 0) {
    if (!architecture.may_have_experts) fail("a ", architecture.name, " model cannot have experts");
    shape.experts_used = metadata.integer(key_of(architecture, "expert_used_count"), 1,
                                          std::min(shape.experts, kMaxExpertsUsed));
  }
  const bool has_own_size = architecture.sizes_experts && shape.experts > 0;
  shape.feed_forward = size(has_own_size ? "expert_feed_forward_length" : "feed_forward_length");
  shape.heads = size("attention.head_count");
  shape.kv_heads = size("attention.head_count_kv", shape.heads);
  shape.head_size = size("attention.key_length", shape.width / shape.heads);
  if (size("attention.value_length", shape.head_size) != shape.head_size) {
    fail("keys and values of different lengths are not supported");
  }
  shape.check_limits();
  shape.epsilon = metadata.positive_real(epsilon_key(architecture));
  if (architecture.positions != Positions::kLearned) read_rope(metadata, shape);
  if (architecture.may_slide) {
    shape.window =
        metadata.integer(key_of(architecture, "attention.sliding_window"), 0, kMaxSize, 0);
  }
  return shape;
}

void Hyperparameters::write(Metadata& metadata) const {
  const auto set = [&](std::string_view name, Value value) {
    metadata.set(key_of(*architecture, name), std::move(value));
  };
  metadata.set("general.architecture", Value::text(architecture->name));
  set("block_count", Value::u32(layers));
  set("context_length", Value::u32(context));
  set("embedding_length", Value::u32(width));
  // The peers require this key even where no layer is dense.
  set("feed_forward_length",
      Value::u32(feed_forward *
                 (architecture->sizes_experts ? std::max<int64_t>(1, experts_used) : 1)));
  if (experts > 0) {
    set("expert_count", Value::u32(experts));
    set("expert_used_count", Value::u32(experts_used));
    if (architecture->sizes_experts) set("expert_feed_forward_length", Value::u32(feed_forward));
  }
  set("attention.head_count", Value::u32(heads));
  metadata.set(epsilon_key(*architecture), Value::f32(epsilon));
  if (architecture->positions == Positions::kLearned) return;

  set("attention.head_count_kv", Value::u32(kv_heads));
  set("attention.key_length", Value::u32(head_size));
  set("attention.value_length", Value::u32(head_size));
  // ik_llama.cpp requires the key of phi3.
  if (window > 0 || architecture->name == "phi3")
    set("attention.sliding_window", Value::u32(window));
  set("rope.dimension_count", Value::u32(head_size - unrotated));
  set("rope.freq_base", Value::f32(rope_base));
  if (rope_linear_factor != 1) {
    set("rope.scaling.type", Value::text("linear"));
    set("rope.scaling.factor", Value::f32(rope_linear_factor));
  }
  if (original_context > 0)
    set("rope.scaling.original_context_length", Value::u32(original_context));
  if (rope_magnitude != 1) set("rope.scaling.attn_factor", Value::f32(rope_magnitude));
}

}  // namespace tileq
