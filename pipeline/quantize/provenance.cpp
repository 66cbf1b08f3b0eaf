#include "pipeline/quantize/provenance.h"

#include <algorithm>

#include "ggml/checksums.h"
#include "models/text/text.h"
#include "pipeline/model_hashes.h"

namespace tileq {
namespace {

constexpr const char* kMethodKey = "tileq.quantize.method";
constexpr const char* kEffortKey = "tileq.quantize.effort";
constexpr const char* kRecipeKey = "tileq.quantize.recipe";
constexpr const char* kTextHashKey = "tileq.quantize.calibration.xxh3";
constexpr const char* kTokensKey = "tileq.quantize.calibration.tokens";
constexpr const char* kFitKeysKey = "tileq.quantize.fit_keys";

Value as_value(std::span<const uint64_t> keys) {
  return Value::numbers(ValueType::kU64, keys.data(), std::ssize(keys));
}

// These only describe a file, so one of another type is no reason to refuse it.
std::string text_or_nothing(const Metadata& metadata, const std::string& key) {
  const Value* value = metadata.find(key);
  return value != nullptr && value->type() == ValueType::kString ? printable(value->as_text()) : "";
}

}  // namespace

uint64_t hash_of(const Chunks& text) {
  Hasher hasher;
  hasher.add(text.tokens);
  return hasher.hash();
}

void record_provenance(const Provenance& provenance, Quantization& quantization) {
  const auto& conversions = quantization.conversions();
  if (std::ranges::all_of(conversions, &Conversion::is_lossless)) return;
  Metadata& keys = quantization.metadata();
  for (const char* key :
       {kMethodKey, kEffortKey, kRecipeKey, kTextHashKey, kTokensKey, kFitKeysKey})
    keys.erase(key);
  if (std::ranges::none_of(conversions, &Conversion::is_fitted)) return;
  if (!provenance.method.empty()) keys.set(kMethodKey, Value::text(provenance.method));
  keys.set(kEffortKey, Value::u32(provenance.effort));
  keys.set(kRecipeKey, Value::text(printable(provenance.recipe)));
  if (const Chunks* text = provenance.calibration) {
    keys.set(kTextHashKey, Value::text(hash_text(hash_of(*text))));
    keys.set(kTokensKey, Value::integer(ValueType::kU64, std::ssize(text->tokens)));
  }
  keys.set(kFitKeysKey, as_value(std::vector<uint64_t>(conversions.size())));
}

void record_fit_keys(std::vector<uint64_t> keys, std::span<const uint64_t> checksums,
                     Metadata& metadata) {
  for (size_t i = 0; i < keys.size(); ++i) keys[i] ^= checksums[i];
  const Value* room = metadata.find(kFitKeysKey);
  if (room != nullptr && *room == as_value(std::vector<uint64_t>(keys.size())))
    metadata.set(kFitKeysKey, as_value(keys));
}

std::string maker_of(const Metadata& metadata) {
  if (metadata.find(kRecipeKey) != nullptr) {
    const std::string method = text_or_nothing(metadata, kMethodKey);
    return method.empty() ? "tileq" : concat("tileq (", method, ')');
  }
  const std::string maker = text_or_nothing(metadata, "general.quantized_by");
  return concat(maker.empty() ? "other" : maker,
                metadata.find("quantize.imatrix.file") != nullptr ? " (imatrix)" : "");
}

std::string recipe_of(const Metadata& metadata) { return text_or_nothing(metadata, kRecipeKey); }

Donor::Donor(ModelData model, int threads) : model_(std::move(model)) {
  const Value* keys = model_.metadata.find(kFitKeysKey);
  if (keys == nullptr || keys->type() != ValueType::kArray ||
      keys->element_type() != ValueType::kU64) {
    fail("it does not record how its tensors were fitted, so none is known to be unchanged");
  }
  ByteReader reader(keys->packed());
  for (const std::optional<uint64_t>& checksum : stored_checksums(model_)) {
    if (reader.remaining() == 0) break;
    const auto stored = reader.number<uint64_t>();
    if (checksum) fit_keys_.insert(stored ^ *checksum);
  }
  const Verification result = verify_checksums(model_, threads);
  if (!result.problems.empty()) fail(result.problems[0]);
}

const Tensor* Donor::find(uint64_t fit_key, const Tensor& planned) const {
  const Tensor* own = model_.find(planned.name);
  const bool is_alike =
      own != nullptr && own->format == planned.format && own->shape == planned.shape;
  return is_alike && fit_keys_.contains(fit_key) ? own : nullptr;
}

bool Donor::is(const ModelData& planned, const Shards& shards,
               std::span<const uint64_t> keys) const {
  const auto without_hashes = [](Metadata metadata) {
    for (const char* key : {kChecksumsKey, kFitKeysKey}) metadata.erase(key);
    return metadata.entries();
  };
  return model_.shards == shards &&
         without_hashes(model_.metadata) == without_hashes(planned.metadata) &&
         std::ranges::equal(model_.tensors(), planned.tensors(), {}, &Tensor::name,
                            &Tensor::name) &&
         std::ranges::all_of(keys, [&](uint64_t key) { return fit_keys_.contains(key); });
}

}  // namespace tileq
