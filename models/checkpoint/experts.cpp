#include "models/checkpoint/experts.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "ggml/gguf.h"

namespace tileq {
namespace {

using StoredTensors = std::map<std::string, StoredTensor>;

constexpr size_t kMaxNameBytes = 96;

// The names of a stack's parts, before and after the expert's number. Both are empty for a tensor
// that is no stack.
std::pair<std::string, std::string> part_names(const std::string& name) {
  constexpr std::string_view kExperts = ".experts.";
  const size_t found = name.rfind(kExperts);
  if (found == std::string::npos) return {};
  const size_t own = found + kExperts.size();
  for (const std::string module : {"gate_up_proj", "down_proj"}) {
    if (!name.substr(own).starts_with(module)) continue;
    const std::string rest = name.substr(own + module.size());
    return {name.substr(0, own),
            concat('.', module, '.', rest.empty() ? "weight" : rest.substr(1))};
  }
  return {};
}

void split(const std::string& name, const StoredTensor& fused, int64_t experts,
           StoredTensors& stored) {
  const std::vector<int64_t>& shape = fused.shape;
  if (shape.empty() || shape[0] != experts || fused.bytes == 0 || fused.bytes % experts != 0) {
    fail("its shape is ", shape_text(shape), ", which is not that of ", experts, " experts");
  }
  // Each part gets a name, so a small header could otherwise fill memory.
  if (name.size() > kMaxNameBytes) fail("tileq does not know where it belongs");
  if (std::ssize(stored) + experts > kMaxTensors) {
    fail("with its experts, there are over ", kMaxTensors, " tensors");
  }
  const auto [before, after] = part_names(name);
  const int64_t bytes = fused.bytes / experts;
  for (int64_t i = 0; i < experts; ++i) {
    const StoredTensor part{fused.dtype, {shape.begin() + 1, shape.end()},
                            fused.file,  fused.offset + i * bytes,
                            bytes,       true};
    if (!stored.emplace(concat(before, i, after), part).second) fail("it occurs under two names");
  }
}

// The one that they share, or else each one's in turn.
std::vector<int32_t> column_orders(const std::vector<Tensor>& parts) {
  const auto agrees = [&](const Tensor& part) {
    return part.column_order == parts[0].column_order;
  };
  if (std::ranges::all_of(parts, agrees)) return parts[0].column_order;
  std::vector<int32_t> unsorted(parts[0].columns());
  std::iota(unsorted.begin(), unsorted.end(), 0);
  std::vector<int32_t> orders;
  for (const Tensor& part : parts) {
    const std::vector<int32_t>& order = part.column_order.empty() ? unsorted : part.column_order;
    orders.insert(orders.end(), order.begin(), order.end());
  }
  return orders;
}

Tensor stacked(std::vector<Tensor> parts) {
  Tensor stack = parts[0];
  stack.column_order = column_orders(parts);
  stack.shape.push_back(std::ssize(parts));
  stack.read_rows = [held = std::make_shared<const std::vector<Tensor>>(std::move(parts))](
                        int64_t first, int64_t count, uint8_t* out) {
    const int64_t rows = held->front().rows();
    for (const int64_t end = first + count; first < end;) {
      const Tensor& part = (*held)[first / rows];
      const int64_t taken = std::min(end - first, rows - first % rows);
      part.read_rows(first % rows, taken, out);
      first += taken;
      out += taken * part.row_bytes();
    }
  };
  return stack;
}

}  // namespace

void split_fused_experts(StoredTensors& stored, int64_t experts) {
  StoredTensors fused;
  for (const auto& [name, tensor] : stored) {
    if (!part_names(name).first.empty()) fused[name] = tensor;
  }
  for (const auto& entry : fused) {
    stored.erase(entry.first);
    concerning("tensor " + entry.first, [&] { split(entry.first, entry.second, experts, stored); });
  }
}

void stack_experts(std::map<Place, Tensor>& tensors, int64_t experts,
                   std::vector<std::string>& warnings) {
  std::vector<std::string> decoded;
  int64_t decoded_bytes = 0;
  for (auto first = tensors.begin(); first != tensors.end(); ++first) {
    if (first->first.expert < 0) continue;
    const Tensor& model = first->second;
    std::vector<Tensor> parts;
    auto end = first;
    for (; end != tensors.end() && end->second.name == model.name; ++end) {
      if (end->first.expert != std::ssize(parts)) break;
      if (end->second.shape != model.shape) {
        fail("tensor ", model.name, ": expert ", parts.size(), " is ",
             shape_text(end->second.shape), ", but the first is ", shape_text(model.shape));
      }
      parts.push_back(end->second);
    }
    if (std::ssize(parts) < experts)
      fail("tensor ", model.name, ": expert ", parts.size(), " is missing");
    if (std::ssize(parts) > experts || parts.empty())
      fail("tensor ", model.name, ": the config gives only ", experts, " experts");
    const auto differs = [&](const Tensor& part) { return part.format != model.format; };
    if (std::ranges::any_of(parts, differs)) {
      std::ranges::transform(parts, parts.begin(), as_floats);
      decoded.push_back(model.name);
      decoded_bytes += experts * parts[0].bytes();
    }
    first->second = stacked(std::move(parts));
    tensors.erase(std::next(first), end);
  }
  if (!decoded.empty()) {
    warnings.push_back(concat("the experts of ", decoded.size(), " tensors, such as ", decoded[0],
                              ", differ in type, so they are held as F32, in ", decoded_bytes >> 20,
                              " MiB; quantize them anew to run them"));
  }
}

}  // namespace tileq
