#include "pipeline/quantize/interleaving.h"

#include <algorithm>
#include <sstream>

#include "ggml/bundles.h"
#include "models/mix.h"
#include "models/text/text.h"
#include "quants/foreign.h"
#include "quants/interleaved.h"

namespace tileq {
namespace {

bool has_plain_twin(const Tensor& tensor) {
  return tensor.format->is_interleaved() && tensor.format->interleaving->has_twin() &&
         has_whole_bundles(tensor);
}

}  // namespace

std::string obstacle_to_interleaving(const Format& format, const Tensor& tensor) {
  if (!format.is_interleaved()) return "";
  if (tensor.name == "token_embd.weight" || tensor.name == "per_layer_token_embd.weight")
    return "embeddings are never interleaved";
  const KernelShape shape = format.interleaving->kernel_shape;
  if (tensor.matrix_rows() % shape.rows != 0) {
    return concat("ik_llama.cpp needs a multiple of ", shape.rows, " rows for ", format.name,
                  ", not ", tensor.matrix_rows());
  }
  if (tensor.columns() % shape.columns != 0) {
    return concat("ik_llama.cpp needs a multiple of ", shape.columns, " columns for ", format.name,
                  ", not ", tensor.columns());
  }
  return "";
}

const Format& interleaved_if_possible(const Format& plain, const Tensor& tensor) {
  const Format* twin = interleaved_twin(plain);
  return *(twin != nullptr && obstacle_to_interleaving(*twin, tensor).empty() ? twin : &plain);
}

Repacker::Repacker(const std::string& type, const std::vector<std::string>& patterns) {
  // ik_llama.cpp demands a type and ignores it, so its command lines may name any.
  if (const Format* named = type.empty() || find_foreign_format(type) != nullptr
                                ? nullptr
                                : preset_named(type).format) {
    named_ = named->is_interleaved() ? Named::kInterleaved : Named::kPlain;
  }
  for (const std::string& list : patterns) {
    std::istringstream parts(list);
    for (std::string part; std::getline(parts, part, ',');)
      concerning("--repack-pattern", [&] { patterns_.emplace_back(part + "=copy"); });
  }
  if (patterns_.empty() && !patterns.empty()) fail("--repack-pattern holds no pattern");
}

std::map<std::string, const Format*> Repacker::choose(const ModelData& source,
                                                      Monitor& monitor) const {
  std::map<std::string, const Format*> to_plain;
  std::map<std::string, const Format*> to_interleaved;
  std::map<std::string, std::vector<std::string>> hindered;  // By obstacle.
  std::vector<std::string> twinless;
  for (const Tensor& tensor : source.tensors()) {
    const auto matches = [&](const Rule& rule) { return rule.matches(tensor.name); };
    if (!patterns_.empty() && std::ranges::none_of(patterns_, matches)) continue;
    if (has_plain_twin(tensor)) {
      to_plain[tensor.name] = &plain_rows(*tensor.format);
    } else if (tensor.format->is_interleaved()) {
      twinless.push_back(tensor.name);
    } else if (const Format* twin = interleaved_twin(*tensor.format)) {
      const std::string obstacle = obstacle_to_interleaving(*twin, tensor);
      if (obstacle.empty()) {
        to_interleaved[tensor.name] = twin;
      } else {
        hindered[obstacle].push_back(tensor.name);
      }
    }
  }
  const bool goes_back = !to_plain.empty() && named_ != Named::kInterleaved &&
                         (named_ == Named::kPlain || to_interleaved.empty());
  if (goes_back) {
    monitor.log(concat("giving ", to_plain.size(), " tensors plain rows"));
    if (!twinless.empty())
      monitor.warn(first_and_more(twinless) + ": no plain type holds these weights, so they stay");
    return to_plain;
  }
  for (const auto& [obstacle, names] : hindered)
    monitor.log(concat(first_and_more(names), ": left plain, since ", obstacle));
  if (to_interleaved.empty()) {
    monitor.warn("no tensor can be repacked, so the file is copied");
  } else {
    monitor.log(concat("interleaving the rows of ", to_interleaved.size(), " tensors"));
  }
  return to_interleaved;
}

void relabel_repacked(const ModelData& model, Metadata& metadata) {
  constexpr const char* kKey = "general.file_type";
  const auto preset_in = [&](const char* key) {
    const Value* value = metadata.find(key);
    if (value == nullptr || !is_integer(value->type())) return Preset{};
    return find_preset(std::to_string(value->as_integer())).value_or(Preset{});
  };
  const Preset now = preset_in(kKey);
  if (now.format == nullptr) return;
  const Format& plain = plain_rows(*now.format);
  const Format* twin = interleaved_twin(plain);
  if (twin == nullptr || !twin->interleaving->has_twin()) return;
  const bool is_interleaved = std::ranges::any_of(model.tensors(), has_plain_twin);
  if (is_interleaved == now.format->is_interleaved()) return;

  const Preset earlier = preset_in(kPlainFileTypeKey);
  const uint32_t plain_type = earlier.format == &plain ? earlier.file_type : plain.file_type;
  metadata.set(kKey, Value::u32(is_interleaved ? twin->file_type : plain_type));
  metadata.erase(kPlainFileTypeKey);
  if (is_interleaved && now.file_type != plain.file_type)
    metadata.set(kPlainFileTypeKey, Value::u32(now.file_type));
}

}  // namespace tileq
