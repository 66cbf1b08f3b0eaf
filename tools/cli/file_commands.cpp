// The commands that look into a model without running it.
#include "models/text/text.h"
#include "pipeline/records.h"
#include "tools/cli/commands.h"
#include "tools/cli/common.h"

namespace tileq::cli {
namespace {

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

}  // namespace

void inspect(const InspectArguments& arguments) {
  Console console;
  const ModelData model = inspect_model(arguments, console);
  if (arguments.json) return print(to_json(record_of(model)));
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

void verify(const FileOptions& options) {
  Console console;
  const VerifyResult result = verify_model(options, console);
  const std::string foreign =
      concat(", but for the values of ", result.foreign, " that tileq cannot decode");
  print(fmt::format(
      "OK: {} tensors are whole and finite{}; {} match their checksums, {} have none\n",
      result.tensors, result.foreign == 0 ? "" : foreign, result.matched, result.unchecked));
}

void dump(const DumpOptions& options) {
  Console console;
  dump_tensor(options, console);
}

}  // namespace tileq::cli
