#include "models/checkpoint/generation_config.h"

#include <cmath>
#include <limits>

namespace tileq {
namespace {

struct Setting {
  const char* source;
  const char* key;
  ValueType type;
};

// Of two sources for one key, the later counts.
constexpr Setting kSampling[] = {
    {"sequence", "sequence", ValueType::kString},
    {"top_k", "top_k", ValueType::kI32},
    {"top_p", "top_p", ValueType::kF32},
    {"min_p", "min_p", ValueType::kF32},
    {"xtc_probability", "xtc_probability", ValueType::kF32},
    {"xtc_threshold", "xtc_threshold", ValueType::kF32},
    {"temperature", "temp", ValueType::kF32},
    {"penalty_last_n", "penalty_last_n", ValueType::kI32},
    {"repetition_penalty", "penalty_repeat", ValueType::kF32},
    {"penalty_repeat", "penalty_repeat", ValueType::kF32},
    {"mirostat", "mirostat", ValueType::kI32},
    {"mirostat_tau", "mirostat_tau", ValueType::kF32},
    {"mirostat_eta", "mirostat_eta", ValueType::kF32},
};

Value value_of(const Json& json, const Setting& setting) {
  if (setting.type == ValueType::kString) {
    return Value::text(required<std::string>(json, setting.source));
  }
  if (setting.type == ValueType::kI32) {
    return Value::integer(setting.type, required<int64_t>(json, setting.source));
  }
  const auto real = required<double>(json, setting.source);
  if (std::abs(real) > std::numeric_limits<float>::max()) {
    fail("'", setting.source, "' is too large");
  }
  return Value::f32(real);
}

// One id, or a list.
std::vector<int64_t> eos_ids(const Json& json) {
  std::vector<int64_t> ids;
  for (const Json& id : member(json, "eos_token_id")) {
    ids.push_back(concerning("'eos_token_id'", [&] { return integer_of(id); }));
  }
  return ids;
}

}  // namespace

std::optional<ValueType> sampling_key_type(std::string_view key) {
  for (const Setting& setting : kSampling) {
    if (key == concat("general.sampling.", setting.key)) return setting.type;
  }
  return {};
}

GenerationConfig read_generation_config(const std::filesystem::path& folder, const Json& config,
                                        ModelData& model) {
  const std::filesystem::path path = model.files.emplace_back(folder / "generation_config.json");
  const auto warn_if_refused = [&](const auto& work) {
    try {
      work();
    } catch (const Error& error) {
      model.warnings.push_back(concat(error.what(), "; it is passed over"));
    }
  };
  GenerationConfig result;
  Json json;
  warn_if_refused([&] {
    json = read_json_if_present(path);
    result.stop_ids = concerning(path.string(), [&] { return eos_ids(json); });
  });
  for (const Setting& setting : kSampling) {
    if (member(json, setting.source).is_null()) continue;
    warn_if_refused([&] {
      result.sampling.set(concat("general.sampling.", setting.key),
                          concerning(path.string(), [&] { return value_of(json, setting); }));
    });
  }
  // A lone id in config.json is often a stale default, which generation_config.json replaces.
  const auto own = concerning((folder / "config.json").string(), [&] { return eos_ids(config); });
  if (result.stop_ids.empty() || own.size() > 1) {
    result.stop_ids.insert(result.stop_ids.end(), own.begin(), own.end());
  }
  return result;
}

}  // namespace tileq
