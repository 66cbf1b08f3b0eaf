#include "models/architecture.h"

#include <array>
#include <tuple>

#include "base/arithmetic.h"
#include "ggml/graph.h"
#include "models/rope.h"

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

std::string epsilon_key(const Hyperparameters& shape) {
  return shape.key(shape.architecture->layer_norm ? "attention.layer_norm_epsilon"
                                                  : "attention.layer_norm_rms_epsilon");
}

void read_window(const Metadata& metadata, Hyperparameters& shape) {
  const std::string pattern_key = shape.key("attention.sliding_window_pattern");
  const Value* pattern = metadata.find(pattern_key);
  if (pattern == nullptr && !shape.architecture->may_slide) return;
  shape.window = metadata.integer(shape.key("attention.sliding_window"), 0, kMaxSize, 0);
  if (pattern == nullptr || shape.window == 0) return;
  concerning("key " + pattern_key, [&] {
    if (pattern->element_count() != shape.layers) {
      fail("it has ", pattern->element_count(), " entries, for ", shape.layers, " layers");
    }
    for (const Value& slides : pattern->elements(shape.layers)) {
      shape.sliding_layers.push_back(slides.as_flag());
    }
  });
}

void write_window(const Hyperparameters& shape, Metadata& metadata) {
  // ik_llama.cpp requires the key of phi3.
  if (shape.window == 0 && shape.architecture->name != "phi3") return;
  metadata.set(shape.key("attention.sliding_window"), Value::u32(shape.window));
  if (shape.sliding_layers.empty() && shape.architecture->may_slide) return;
  std::vector<Value> pattern;
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    pattern.push_back(Value::flag(shape.window_of(layer) > 0));
  }
  metadata.set(shape.key("attention.sliding_window_pattern"),
               Value::array(ValueType::kBool, pattern));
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
  Hyperparameters shape;
  shape.architecture = &architecture;
  const auto size = [&](std::string_view name, std::optional<int64_t> fallback = {}) {
    return metadata.integer(shape.key(name), 1, kMaxRowWeights, fallback);
  };

  shape.context = metadata.integer(shape.key("context_length"), 1, kMaxSize);
  shape.width = size("embedding_length");
  shape.layers = metadata.integer(shape.key("block_count"), 1, kMaxLayers);
  shape.experts = metadata.integer(shape.key("expert_count"), 0, kMaxExperts, 0);
  if (shape.experts > 0) {
    if (!architecture.may_have_experts) fail("a ", architecture.name, " model cannot have experts");
    shape.experts_used = metadata.integer(shape.key("expert_used_count"), 1,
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
  shape.epsilon = metadata.positive_real(epsilon_key(shape));
  shape.causal = metadata.flag(shape.key("attention.causal"), true);
  if (architecture.positions != Positions::kLearned) read_rope_keys(metadata, shape);
  read_window(metadata, shape);
  return shape;
}

void Hyperparameters::write(Metadata& metadata) const {
  const auto set = [&](std::string_view name, Value value) {
    metadata.set(key(name), std::move(value));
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
  metadata.set(epsilon_key(*this), Value::f32(epsilon));
  if (!causal) set("attention.causal", Value::flag(false));
  if (architecture->positions == Positions::kLearned) return;

  set("attention.head_count_kv", Value::u32(kv_heads));
  set("attention.key_length", Value::u32(head_size));
  set("attention.value_length", Value::u32(head_size));
  write_window(*this, metadata);
  write_rope_keys(*this, metadata);
}

}  // namespace tileq
