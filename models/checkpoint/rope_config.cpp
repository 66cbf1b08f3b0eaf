#include "models/checkpoint/rope_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "models/rope.h"

namespace tileq {
namespace {

constexpr const char* kOriginalContext = "original_max_position_embeddings";

int64_t pairs_of(const Hyperparameters& shape) { return shape.rope.pairs(shape.head_size); }

double stretch_of(const Json& parameters, const Hyperparameters& shape) {
  return read_positive(
      parameters, "factor",
      static_cast<double>(shape.context) / static_cast<double>(shape.rope.original_context));
}

// Pairs that turn many times within the original context are left alone, those that turn few times
// are slowed by the factor, and those between are blended.
std::vector<float> llama_3_divisors(const Json& parameters, const Hyperparameters& shape) {
  const auto factor = required<double>(parameters, "factor");
  const double few = value_or(parameters, "low_freq_factor", 1.0);
  const double many = value_or(parameters, "high_freq_factor", 4.0);
  const auto context = static_cast<double>(original_context(parameters, shape));
  if (factor <= 0 || many < few) {
    fail("Llama 3 RoPE needs a positive factor, and high_freq_factor >= low_freq_factor");
  }
  std::vector<float> divisors;
  for (int64_t i = 0; i < pairs_of(shape); ++i) {
    const double frequency =
        std::pow(shape.rope.base, -static_cast<double>(i) / static_cast<double>(pairs_of(shape)));
    const double turns = context * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - few) / (many - few), 0.0, 1.0);
    divisors.push_back(static_cast<float>(1 / (kept + (1 - kept) / factor)));
  }
  return divisors;
}

// Only the first pairs turn. A huge divisor stills the others.
std::vector<float> proportional_divisors(const Json& parameters, const Hyperparameters& shape) {
  std::vector<float> divisors(turned_values(parameters, shape.head_size) / 2,
                              static_cast<float>(read_positive(parameters, "factor", 1)));
  divisors.resize(pairs_of(shape), 1e30F);
  return divisors;
}

void parse_long_rope(const Json& parameters, Config& config) {
  Hyperparameters& shape = config.shape;
  shape.rope.scaling = RopeScaling::kLongRope;
  for (const std::string length : {"long", "short"}) {
    const auto factors = required<std::vector<float>>(parameters, length + "_factor");
    if (std::ssize(factors) != pairs_of(shape)) {
      fail("'", length, "_factor' has ", factors.size(), " values, but RoPE turns ",
           pairs_of(shape), " pairs");
    }
    config.rope_divisors["rope_factors_" + length + ".weight"] = factors;
  }
  shape.rope.original_context = original_context(parameters, shape);
  const auto original = static_cast<double>(shape.rope.original_context);
  const double stretch = stretch_of(parameters, shape);
  shape.rope.magnitude =
      value_or(parameters, "attention_factor",
               stretch > 1 ? std::sqrt(1 + std::log(stretch) / std::log(original)) : 1.0);
}

void parse_yarn(const Json& parameters, Hyperparameters& shape) {
  // For these, transformers takes zero to mean that they are not given.
  const auto unless_zero = [&](const char* key, double fallback) {
    return value_or(parameters, key, 0.0) == 0 ? fallback : read_positive(parameters, key);
  };
  shape.rope.scaling = RopeScaling::kYarn;
  shape.rope.original_context = original_context(parameters, shape);
  shape.rope.factor = stretch_of(parameters, shape);
  shape.rope.yarn = {unless_zero("beta_fast", shape.rope.yarn.beta_fast),
                     unless_zero("beta_slow", shape.rope.yarn.beta_slow),
                     value_or(parameters, "truncate", shape.rope.yarn.truncate)};

  const double usual = yarn_magnitude(shape.rope.factor);
  const double above = unless_zero("mscale", 0);
  const double below = unless_zero("mscale_all_dim", 0);
  const double implied = above > 0 && below > 0 ? yarn_magnitude(shape.rope.factor, above) /
                                                      yarn_magnitude(shape.rope.factor, below)
                                                : usual;
  shape.rope.magnitude = read_positive(parameters, "attention_factor", implied) / usual;
}

}  // namespace

Json rope_parameters(const Json& json, Config& config) {
  const Json& older = member(json, "rope_scaling");
  const Json& newer = member(json, "rope_parameters");
  const char* key = older.empty() ? "rope_parameters" : "rope_scaling";
  Json parameters = value_or(json, key, Json::object());
  if (!parameters.is_object()) fail("'", key, "' is not an object");
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (parameters.contains(layer_type)) {
      fail("'", key, "' has settings for each type of layer, which is not supported");
    }
  }
  for (const char* name : {"rope_theta", "partial_rotary_factor"}) {
    if (member(parameters, name).is_null()) parameters[name] = member(json, name);
  }
  if (!member(json, kOriginalContext).is_null())
    parameters[kOriginalContext] = json[kOriginalContext];
  if (parameters["rope_theta"].is_null() && newer.contains("rope_theta")) {
    config.warnings.emplace_back(
        "config.json: as in transformers, 'rope_scaling' hides the 'rope_theta' under "
        "'rope_parameters'; put them all under one key");
  }
  return parameters;
}

std::string rope_type(const Json& parameters) {
  return value_or(parameters, "rope_type", value_or<std::string>(parameters, "type", "default"));
}

int64_t original_context(const Json& parameters, const Hyperparameters& shape) {
  const double length = value_or(parameters, kOriginalContext, static_cast<double>(shape.context));
  if (length < 1 || length > INT32_MAX) {
    fail("'", kOriginalContext, "' is ", length, ", but must be from 1 to ", INT32_MAX);
  }
  return std::llround(length);
}

int64_t turned_values(const Json& parameters, int64_t head_size) {
  const std::string key = "partial_rotary_factor";
  const double part = value_or(parameters, key, 1.0);
  if (part <= 0 || part > 1) fail("'", key, "' is ", part, ", but must be above 0 and at most 1");
  return static_cast<int64_t>(static_cast<double>(head_size) * part);
}

void parse_rope_of_type(const std::string& type, const Json& parameters, Config& config) {
  Hyperparameters& shape = config.shape;
  shape.rope.base = read_positive(parameters, "rope_theta", shape.rope.base);
  if (type == "linear" || type == "dynamic") {
    shape.rope.scaling = type == "linear" ? RopeScaling::kLinear : RopeScaling::kDynamic;
    shape.rope.factor = read_positive(parameters, "factor");
  } else if (type == "yarn") {
    parse_yarn(parameters, shape);
    if (shape.rope.yarn != YarnRamp{}) {
      config.warn_that_engines_ignore("YaRN's 'beta_fast', 'beta_slow' and 'truncate'");
    }
  } else if (type == "longrope") {
    parse_long_rope(parameters, config);
  } else if (type == "llama3") {
    config.rope_divisors["rope_freqs.weight"] = llama_3_divisors(parameters, shape);
  } else if (type == "proportional") {
    config.rope_divisors["rope_freqs.weight"] = proportional_divisors(parameters, shape);
  } else if (type != "default") {
    refuse_rope_type(type);
  }
  if (!config.rope_divisors.empty() &&
      shape.architecture->engines_refuse(config.rope_divisors.begin()->first)) {
    config.warnings.push_back(concat("llama.cpp cannot load a ", shape.architecture->name,
                                     " model with RoPE of the type '", type, "'"));
  }
}

void parse_partial_rope(Json parameters, double usual_part, Config& config) {
  parameters["partial_rotary_factor"] = value_or(parameters, "partial_rotary_factor", usual_part);
  const std::string type = rope_type(parameters);
  Hyperparameters& shape = config.shape;
  if (type != "proportional")
    shape.rope.unrotated = shape.head_size - turned_values(parameters, shape.head_size);
  parse_rope_of_type(type, parameters, config);
}

void parse_rope(const Json& parameters, Config& config) {
  const std::string type = rope_type(parameters);
  const int64_t head_size = config.shape.head_size;
  // transformers ignores the key under plain RoPE, and cannot run it under these.
  if (type != "default" && type != "proportional" &&
      turned_values(parameters, head_size) != head_size) {
    fail("'partial_rotary_factor' must be 1 for RoPE of the type '", type, "'");
  }
  parse_rope_of_type(type, parameters, config);
}

}  // namespace tileq
