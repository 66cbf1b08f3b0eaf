// The commands that look into a model without running it.
#include <nlohmann/json.hpp>

#include "base/output_file.h"
#include "ggml/checksums.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/holes.h"
#include "models/text/text.h"
#include "tools/cli/common.h"
#include "tools/report/table.h"

namespace tileq::cli {
namespace {

using Record = nlohmann::ordered_json;

std::string type_text(const Value& value) {
  if (value.type() != ValueType::kArray) return std::string(value_type_name(value.type()));
  return fmt::format("{}[{}]", value_type_name(value.element_type()), value.element_count());
}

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

std::string value_text(const Value& value) {
  constexpr size_t kShownBytes = 60;
  constexpr int64_t kShownElements = 4;
  std::string text;
  if (value.type() == ValueType::kArray) {
    for (const Value& element : value.elements(kShownElements)) {
      text += (text.empty() ? "" : ", ") + value_text(element);
    }
    text = fmt::format("[{}{}]", text, value.element_count() > kShownElements ? ", ..." : "");
  } else if (value.type() == ValueType::kF32) {
    text = fmt::format("{}", static_cast<float>(value.as_real()));
  } else {
    text = std::visit([](auto scalar) { return fmt::format("{}", scalar); }, value.scalar());
  }
  return text.size() <= kShownBytes
             ? text
             : text.substr(0, whole_characters(text.substr(0, kShownBytes))) + "...";
}

double bits_per_weight(int64_t bytes, int64_t weights) {
  return weights == 0 ? 0 : 8.0 * static_cast<double>(bytes) / static_cast<double>(weights);
}

Record model_json(const ModelData& model) {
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

}  // namespace

void inspect(const FileArguments& arguments) {
  const ModelData model = open_and_warn(arguments.model, Need::kWeights);
  if (arguments.json) return print(to_json(model_json(model)));
  Table keys({"key", "type", "value"});
  for (const auto& [key, value] : model.metadata.entries()) {
    keys.add({key, type_text(value), value_text(value)});
  }
  Table tensors({"tensor", "type", "shape", "size:", "bits/weight:"});
  for (const Tensor& tensor : model.tensors()) {
    tensors.add({tensor.name,
                 concat(tensor.format->name, tensor.column_order.empty() ? "" : ", act-order"),
                 shape_text(tensor.shape), size_text(tensor.bytes()),
                 fmt::format("{:.3f}", bits_per_weight(tensor.bytes(), tensor.weights()))});
  }
  print(fmt::format("{}\n{}\n{} tensors, {} weights, {}, {:.3f} bits per weight\n", keys.markdown(),
                    tensors.markdown(), model.tensors().size(), model.weights(),
                    size_text(model.bytes()), bits_per_weight(model.bytes(), model.weights())));
}

void verify(const FileArguments& arguments) {
  const ModelData model = open_and_warn(arguments.model, Need::kWeights);
  const Verification result = concerning(arguments.model, [&] { return verify_tensors(model); });
  for (const std::string& problem : result.problems) log_line(problem);
  if (!result.problems.empty()) {
    fail(arguments.model, ": damage in ", result.problems.size(), " of ", model.tensors().size(),
         " tensors");
  }
  if (result.unchecked > 0) concerning(arguments.model, [&] { refuse_holes(model); });
  const auto foreign = std::ranges::count_if(
      model.tensors(), [](const Tensor& tensor) { return tensor.format->is_foreign; });
  print(fmt::format(
      "OK: {} tensors are whole and finite{}; {} match their checksums, {} have none\n",
      model.tensors().size(),
      foreign == 0 ? "" : concat(", but for the values of ", foreign, " that tileq cannot decode"),
      result.matched, result.unchecked));
}

void dump(const FileArguments& arguments) {
  const ModelData model = open_and_warn(arguments.model, Need::kWeights);
  const Tensor& tensor = model.tensor(arguments.tensor);
  tensor.check_decodable();
  ModelData alone;
  alone.metadata = model.metadata;
  alone.files = model.files;
  alone.add(tensor);
  refuse_damage(alone, arguments.model, {.ignore_checksums = arguments.ignore_checksums});
  const int64_t row_bytes = tensor.columns() * int64_t{sizeof(float)};
  OutputFile file(arguments.output, tensor.rows() * row_bytes, model.files);
  for (int64_t first = 0; first < tensor.rows(); first += tensor.rows_per_piece()) {
    const int64_t count = std::min(tensor.rows_per_piece(), tensor.rows() - first);
    file.write(first * row_bytes, tensor.decode(first, count).data(), count * row_bytes);
  }
  file.commit();
  log("wrote {} rows of {} fp32 values to {}", tensor.rows(), tensor.columns(), arguments.output);
}

}  // namespace tileq::cli
