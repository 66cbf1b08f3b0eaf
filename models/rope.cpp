#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/arithmetic.h"
#include "ggml/tensor.h"
#include "models/hyperparameters.h"

namespace tileq {
namespace {

// Other engines have no dynamic scaling. It changes nothing within the trained context.
constexpr const char* kDynamicFactorKey = "tileq.rope.dynamic_factor";

void read_yarn_keys(const Metadata& keys, Hyperparameters& shape) {
  YarnRamp& ramp = shape.rope.yarn;
  ramp.beta_fast = keys.positive_real(shape.key("rope.scaling.yarn_beta_fast"), ramp.beta_fast);
  ramp.beta_slow = keys.positive_real(shape.key("rope.scaling.yarn_beta_slow"), ramp.beta_slow);
  ramp.truncate = keys.flag(shape.key("rope.scaling.yarn_truncate"), ramp.truncate);
  if (shape.rope.original_context == 0) shape.rope.original_context = shape.context;
  if (shape.rope.base <= 1) fail("YaRN needs a RoPE base above 1, not ", shape.rope.base);
}

void write_yarn_keys(const Hyperparameters& shape, Metadata& keys) {
  const auto set = [&](std::string_view name, Value value) {
    keys.set(shape.key(concat("rope.scaling.yarn_", name)), std::move(value));
  };
  const YarnRamp usual;
  if (shape.rope.yarn.beta_fast != usual.beta_fast)
    set("beta_fast", Value::f32(shape.rope.yarn.beta_fast));
  if (shape.rope.yarn.beta_slow != usual.beta_slow)
    set("beta_slow", Value::f32(shape.rope.yarn.beta_slow));
  if (!shape.rope.yarn.truncate) set("truncate", Value::flag(false));
  // llama.cpp's converter writes this one, but its engine reads only rope.scaling.attn_factor.
  if (shape.rope.magnitude != 1) {
    set("attn_factor", Value::f32(shape.rope.magnitude * yarn_magnitude(shape.rope.factor)));
  }
}

// The part of a pair's frequency that is slowed by the factor.
double slowed_fraction(const Rope& rope, int64_t pair, double pairs) {
  if (rope.scaling == RopeScaling::kLinear) return 1;
  if (rope.scaling != RopeScaling::kYarn) return 0;
  const auto pair_that_turns = [&](double times) {
    const double wavelength = static_cast<double>(rope.original_context) / times;
    return pairs * std::log(wavelength / (2 * std::numbers::pi)) / std::log(rope.base);
  };
  const double fast = pair_that_turns(rope.yarn.beta_fast);
  const double slow = pair_that_turns(rope.yarn.beta_slow);
  const double first = std::max(rope.yarn.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.yarn.truncate ? std::ceil(slow) : slow, 2 * pairs - 1);
  const double along = static_cast<double>(pair) - first;
  return std::clamp(along / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

// Dynamic scaling raises the base once a run outgrows the trained context.
double base_for(const Rope& rope, double reach, double pairs) {
  if (rope.scaling != RopeScaling::kDynamic || reach <= 1) return rope.base;
  return rope.base * std::pow(1 + rope.factor * (reach - 1), pairs / (pairs - 1));
}

}  // namespace

void read_rope_keys(const Metadata& keys, Hyperparameters& shape) {
  const int64_t rotated =
      keys.integer(shape.key("rope.dimension_count"), 1, kMaxRowWeights, shape.head_size);
  if (rotated > shape.head_size || rotated % 2 != 0) {
    fail("RoPE turns ", rotated, " of a head's ", shape.head_size,
         " values, but needs an even number that fits");
  }
  shape.rope.unrotated = shape.head_size - rotated;
  shape.rope.magnitude = keys.positive_real(shape.key("rope.scaling.attn_factor"), 1);
  shape.rope.original_context =
      keys.integer(shape.key("rope.scaling.original_context_length"), 0, kMaxSize, 0);
  shape.rope.base = keys.positive_real(shape.key("rope.freq_base"), shape.rope.base);

  const std::string type = keys.text(shape.key("rope.scaling.type"), "linear");
  if (type == "linear" || type == "yarn") {
    shape.rope.factor = keys.positive_real(shape.key("rope.scaling.factor"),
                                           keys.positive_real(shape.key("rope.scale_linear"), 1));
  }
  if (type == "yarn") {
    shape.rope.scaling = RopeScaling::kYarn;
    read_yarn_keys(keys, shape);
  } else if (type == "longrope") {
    shape.rope.scaling = RopeScaling::kLongRope;
  } else if (type != "linear" && type != "none") {
    refuse_rope_type(type);
  } else if (shape.rope.factor == 1 && keys.find(kDynamicFactorKey) != nullptr) {
    shape.rope.scaling = RopeScaling::kDynamic;
    shape.rope.factor = keys.positive_real(kDynamicFactorKey);
  }
}

void write_rope_keys(const Hyperparameters& shape, Metadata& keys) {
  const auto set = [&](std::string_view name, Value value) {
    keys.set(shape.key(concat("rope.", name)), std::move(value));
  };
  set("dimension_count", Value::u32(shape.head_size - shape.rope.unrotated));
  set("freq_base", Value::f32(shape.rope.base));
  switch (shape.rope.scaling) {
    case RopeScaling::kNone:
    case RopeScaling::kLinear:
      if (shape.rope.factor == 1) break;
      set("scaling.type", Value::text("linear"));
      set("scaling.factor", Value::f32(shape.rope.factor));
      break;
    case RopeScaling::kYarn:
      set("scaling.type", Value::text("yarn"));
      set("scaling.factor", Value::f32(shape.rope.factor));
      write_yarn_keys(shape, keys);
      break;
    case RopeScaling::kLongRope:
      set("scaling.type", Value::text("longrope"));
      break;
    case RopeScaling::kDynamic:
      keys.set(kDynamicFactorKey, Value::f32(shape.rope.factor));
      break;
  }
  if (shape.rope.original_context > 0) {
    set("scaling.original_context_length", Value::u32(shape.rope.original_context));
  }
  if (shape.rope.magnitude != 1) set("scaling.attn_factor", Value::f32(shape.rope.magnitude));
}

void refuse_rope_type(std::string_view type) {
  fail("RoPE scaling of the type '", type, "' is not supported");
}

double yarn_magnitude(double factor, double weight) {
  return factor > 1 ? 1 + 0.1 * weight * std::log(factor) : 1;
}

float rope_magnitude(const Rope& rope) {
  const double own = rope.scaling == RopeScaling::kYarn ? yarn_magnitude(rope.factor) : 1;
  return static_cast<float>(own * rope.magnitude);
}

std::vector<float> rope_frequencies(const Rope& rope, double reach,
                                    std::span<const float> divisors) {
  const auto pairs = static_cast<double>(divisors.size());
  const double base = base_for(rope, reach, pairs);
  std::vector<float> frequencies;
  for (int64_t i = 0; i < std::ssize(divisors); ++i) {
    const double plain = std::pow(base, -static_cast<double>(i) / pairs) / divisors[i];
    frequencies.push_back(
        static_cast<float>(std::lerp(plain, plain / rope.factor, slowed_fraction(rope, i, pairs))));
  }
  return frequencies;
}

}  // namespace tileq
