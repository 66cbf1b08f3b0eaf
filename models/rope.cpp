#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/arithmetic.h"

namespace tileq {
namespace {

// Other engines have no dynamic scaling. It changes nothing within the trained context.
constexpr const char* kDynamicFactorKey = "tileq.rope.dynamic_factor";

void read_yarn_keys(const Metadata& metadata, Hyperparameters& shape) {
  YarnRamp& ramp = shape.yarn;
  ramp.beta_fast = metadata.positive_real(shape.key("rope.scaling.yarn_beta_fast"), ramp.beta_fast);
  ramp.beta_slow = metadata.positive_real(shape.key("rope.scaling.yarn_beta_slow"), ramp.beta_slow);
  ramp.truncate = metadata.flag(shape.key("rope.scaling.yarn_truncate"), ramp.truncate);
  if (shape.original_context == 0) shape.original_context = shape.context;
  if (shape.rope_base <= 1) fail("YaRN needs a RoPE base above 1, not ", shape.rope_base);
}

void write_yarn_keys(const Hyperparameters& shape, Metadata& metadata) {
  const auto set = [&](std::string_view name, Value value) {
    metadata.set(shape.key(concat("rope.scaling.yarn_", name)), std::move(value));
  };
  const YarnRamp usual;
  if (shape.yarn.beta_fast != usual.beta_fast) set("beta_fast", Value::f32(shape.yarn.beta_fast));
  if (shape.yarn.beta_slow != usual.beta_slow) set("beta_slow", Value::f32(shape.yarn.beta_slow));
  if (!shape.yarn.truncate) set("truncate", Value::flag(false));
  // llama.cpp's converter writes this one, but its engine reads only rope.scaling.attn_factor.
  if (shape.rope_magnitude != 1) {
    set("attn_factor", Value::f32(shape.rope_magnitude * yarn_magnitude(shape.rope_factor)));
  }
}

// The share of a pair's frequency that is slowed by the factor.
double slowed_fraction(const Hyperparameters& shape, int64_t pair) {
  if (shape.rope_scaling == RopeScaling::kLinear) return 1;
  if (shape.rope_scaling != RopeScaling::kYarn) return 0;
  const auto pairs = static_cast<double>(shape.rope_pairs());
  const auto pair_that_turns = [&](double times) {
    const double wavelength = static_cast<double>(shape.original_context) / times;
    return pairs * std::log(wavelength / (2 * std::numbers::pi)) / std::log(shape.rope_base);
  };
  const double fast = pair_that_turns(shape.yarn.beta_fast);
  const double slow = pair_that_turns(shape.yarn.beta_slow);
  const double first = std::max(shape.yarn.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(shape.yarn.truncate ? std::ceil(slow) : slow, 2 * pairs - 1);
  const double along = static_cast<double>(pair) - first;
  return std::clamp(along / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

// Dynamic scaling raises the base once a run outgrows the trained context.
double base_for(const Hyperparameters& shape, int64_t context) {
  if (shape.rope_scaling != RopeScaling::kDynamic || context <= shape.context) {
    return shape.rope_base;
  }
  const double excess = static_cast<double>(context) / static_cast<double>(shape.context) - 1;
  const auto pairs = static_cast<double>(shape.rope_pairs());
  return shape.rope_base * std::pow(1 + shape.rope_factor * excess, pairs / (pairs - 1));
}

}  // namespace

void read_rope_keys(const Metadata& metadata, Hyperparameters& shape) {
  const int64_t rotated =
      metadata.integer(shape.key("rope.dimension_count"), 1, kMaxRowWeights, shape.head_size);
  if (rotated > shape.head_size || rotated % 2 != 0) {
    fail("RoPE turns ", rotated, " of a head's ", shape.head_size,
         " values, but needs an even number that fits");
  }
  shape.unrotated = shape.head_size - rotated;
  shape.rope_magnitude = metadata.positive_real(shape.key("rope.scaling.attn_factor"), 1);
  shape.original_context =
      metadata.integer(shape.key("rope.scaling.original_context_length"), 0, kMaxSize, 0);
  shape.rope_base = metadata.positive_real(shape.key("rope.freq_base"), shape.rope_base);

  const std::string type = metadata.text(shape.key("rope.scaling.type"), "linear");
  if (type == "linear" || type == "yarn") {
    shape.rope_factor =
        metadata.positive_real(shape.key("rope.scaling.factor"),
                               metadata.positive_real(shape.key("rope.scale_linear"), 1));
  }
  if (type == "yarn") {
    shape.rope_scaling = RopeScaling::kYarn;
    read_yarn_keys(metadata, shape);
  } else if (type == "longrope") {
    shape.rope_scaling = RopeScaling::kLongRope;
  } else if (type != "linear" && type != "none") {
    fail("RoPE scaling of the type '", type, "' is not supported");
  } else if (shape.rope_factor == 1 && metadata.find(kDynamicFactorKey) != nullptr) {
    shape.rope_scaling = RopeScaling::kDynamic;
    shape.rope_factor = metadata.positive_real(kDynamicFactorKey);
  }
}

void write_rope_keys(const Hyperparameters& shape, Metadata& metadata) {
  const auto set = [&](std::string_view name, Value value) {
    metadata.set(shape.key(concat("rope.", name)), std::move(value));
  };
  set("dimension_count", Value::u32(shape.head_size - shape.unrotated));
  set("freq_base", Value::f32(shape.rope_base));
  switch (shape.rope_scaling) {
    case RopeScaling::kLinear:
      if (shape.rope_factor == 1) break;
      set("scaling.type", Value::text("linear"));
      set("scaling.factor", Value::f32(shape.rope_factor));
      break;
    case RopeScaling::kYarn:
      set("scaling.type", Value::text("yarn"));
      set("scaling.factor", Value::f32(shape.rope_factor));
      write_yarn_keys(shape, metadata);
      break;
    case RopeScaling::kLongRope:
      // The peers know phi3's by its tensors, and ik_llama.cpp has no name for the type.
      if (shape.architecture->name != "phi3") set("scaling.type", Value::text("longrope"));
      break;
    case RopeScaling::kDynamic:
      metadata.set(kDynamicFactorKey, Value::f32(shape.rope_factor));
      break;
  }
  if (shape.original_context > 0) {
    set("scaling.original_context_length", Value::u32(shape.original_context));
  }
  if (shape.rope_magnitude != 1) set("scaling.attn_factor", Value::f32(shape.rope_magnitude));
}

double yarn_magnitude(double factor, double weight) {
  return factor > 1 ? 1 + 0.1 * weight * std::log(factor) : 1;
}

op::Angles rope_angles(const Hyperparameters& shape, int64_t context,
                       std::span<const float> divisors) {
  const double own =
      shape.rope_scaling == RopeScaling::kYarn ? yarn_magnitude(shape.rope_factor) : 1;
  op::Angles angles{{}, static_cast<float>(own * shape.rope_magnitude)};
  const double base = base_for(shape, context);
  const int64_t pairs = shape.rope_pairs();
  for (int64_t i = 0; i < pairs; ++i) {
    const double plain =
        std::pow(base, -static_cast<double>(i) / static_cast<double>(pairs)) / divisors[i];
    angles.frequencies.push_back(
        static_cast<float>(std::lerp(plain, plain / shape.rope_factor, slowed_fraction(shape, i))));
  }
  return angles;
}

}  // namespace tileq
