#include "pipeline/records.h"

namespace tileq {
namespace {

Record value_json(const Value& value) {
  if (value.type() != ValueType::kArray) {
    return std::visit([](auto scalar) { return Record(scalar); }, value.scalar());
  }
  Record list = Record::array();
  for (const Value& element : value.elements(value.element_count())) {
    list.push_back(value_json(element));
  }
  return list;
}

Record perplexity_record(const Mean& loss) {
  return {{"scored_tokens", loss.count()},
          {"perplexity", perplexity_of(loss)},
          {"perplexity_error", perplexity_error(loss)}};
}

Record divergence_record(const Summary& summary) {
  return {{"kld", summary.kld},
          {"kld_error", summary.kld_error},
          {"kld_p99", summary.kld_p99},
          {"same_top", summary.same_top}};
}

Record estimate_record(const Estimate& estimate) {
  return {{"estimate",
           {{"memory_bytes", estimate.memory_bytes},
            {"disk_bytes", estimate.disk_bytes},
            {"seconds", estimate.seconds},
            {"layer_by_layer", estimate.is_layerwise}}}};
}

}  // namespace

Record record_of(const QuantizeResult& result) {
  Record tensors = Record::array();
  for (const PlannedTensor& tensor : result.tensors) {
    tensors.push_back({{"name", tensor.name},
                       {"shape", tensor.shape},
                       {"source_type", tensor.from->name},
                       {"type", tensor.to->name},
                       {"reason", tensor.reason},
                       {"bytes", tensor.bytes},
                       {"error", result.is_dry_run ? Record() : Record(relative_error(tensor))}});
  }
  Record record = {{"files", result.files},
                   {"bytes", result.file_bytes},
                   {"bits_per_weight", result.bits_per_weight},
                   {"engines", result.engines},
                   {"rules", result.rules},
                   {"recipe", result.recipe},
                   {"reused_tensors", result.reused},
                   {"donated_tensors", result.donated},
                   {"seconds", result.seconds},
                   {"tensors", std::move(tensors)}};
  if (result.estimate) record.update(estimate_record(*result.estimate));
  return record;
}

Record record_of(const ImatrixResult& result) {
  if (result.estimate) return estimate_record(*result.estimate);
  Record record = {{"file", result.file},
                   {"entries", result.entries},
                   {"chunks", result.chunks},
                   {"reused_chunks", result.reused}};
  if (result.loss.count() > 0) record.update(perplexity_record(result.loss));
  return record;
}

Record record_of(const PerplexityResult& result) {
  if (result.estimate) return estimate_record(*result.estimate);
  const Scores& scores = result.scores;
  Record record = {{"chunks", result.chunks}, {"context", result.context}};
  record.update(perplexity_record(scores.loss));
  if (scores.divergences.empty()) return record;
  record.update(divergence_record(summarize(scores)));
  record["base_perplexity"] = perplexity_of(scores.base_loss);
  record["token_klds"] = scores.divergences;
  record["token_probability_changes"] = scores.probability_changes;
  return record;
}

Record record_of(const CompareResult& result) {
  if (result.estimate) return estimate_record(*result.estimate);
  Record models = Record::array();
  for (const ComparedModel& model : result.models) {
    Record record = {{"model", model.name},
                     {"bytes", model.bytes},
                     {"bits_per_weight", model.bits_per_weight},
                     {"scored_tokens", model.scores.scored_tokens},
                     {"perplexity", model.scores.perplexity},
                     {"perplexity_error", model.scores.perplexity_error}};
    record.update(divergence_record(model.scores));
    record["maker"] = model.maker;
    record["engines"] = model.engines;
    models.push_back(std::move(record));
  }
  return {{"models", std::move(models)}};
}

Record record_of(const LadderResult& result) {
  Record rungs = Record::array();
  for (const QuantizeResult& rung : result.rungs) rungs.push_back(record_of(rung));
  Record record = record_of(result.comparison);
  record["rungs"] = std::move(rungs);
  return record;
}

Record record_of(const Generation& result) {
  constexpr const char* kStops[] = {"end", "count", "context"};
  return {{"text", result.text},
          {"tokens", result.tokens},
          {"stop", kStops[static_cast<size_t>(result.stop)]},
          {"seconds", result.seconds}};
}

Record record_of(const Reply& result) {
  Record record = record_of(static_cast<const Generation&>(result));
  record["content"] = result.content;
  record["reasoning"] = result.reasoning;
  record["prompt_tokens"] = result.prompt_tokens;
  record["reused_tokens"] = result.reused_tokens;
  return record;
}

Record record_of(const std::vector<int32_t>& tokens) { return {{"tokens", tokens}}; }

Record record_of(const ModelData& model) {
  Record keys = Record::array();
  for (const auto& [key, value] : model.metadata.entries()) {
    keys.push_back({{"name", key}, {"type", type_text(value)}, {"value", value_json(value)}});
  }
  Record tensors = Record::array();
  for (const Tensor& tensor : model.tensors()) {
    tensors.push_back({{"name", tensor.name},
                       {"type", tensor.format->name},
                       {"act_order", !tensor.column_order.empty()},
                       {"shape", tensor.shape},
                       {"bytes", tensor.bytes()},
                       {"bits_per_weight", bits_per_weight(tensor.bytes(), tensor.weights())}});
  }
  return {{"weights", model.weights()},
          {"bytes", model.bytes()},
          {"bits_per_weight", bits_per_weight(model.bytes(), model.weights())},
          {"keys", std::move(keys)},
          {"tensors", std::move(tensors)}};
}

Record record_of(const VerifyResult& result) {
  return {{"tensors", result.tensors},
          {"matched", result.matched},
          {"unchecked", result.unchecked},
          {"undecodable", result.foreign}};
}

Record record_of(const DumpResult& result) {
  return {{"rows", result.rows}, {"columns", result.columns}};
}

std::string type_text(const Value& value) {
  if (value.type() != ValueType::kArray) return std::string(value_type_name(value.type()));
  return concat(value_type_name(value.element_type()), '[', value.element_count(), ']');
}

}  // namespace tileq
