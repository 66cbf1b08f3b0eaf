#include "models/checkpoint/expert_gates.h"

#include <algorithm>

#include "base/error.h"

namespace tileq {
namespace {

// Each expert's gate rows, and then its up rows.
Tensor fused(const Tensor& gate, const Tensor& up, std::string name) {
  const auto read = [gate, up](int64_t first, int64_t count, uint8_t* out) {
    const int64_t rows = gate.matrix_rows();
    for (const int64_t end = first + count; first < end;) {
      const int64_t taken = std::min(end - first, rows - first % rows);
      const Tensor& half = first / rows % 2 == 0 ? gate : up;
      half.read_rows(first / rows / 2 * rows + first % rows, taken, out);
      first += taken;
      out += taken * half.row_bytes();
    }
  };
  Tensor both = gate;
  both.name = std::move(name);
  both.shape[1] *= 2;
  both.read_rows = read;
  return both;
}

}  // namespace

void fuse_expert_gates(std::map<Place, Tensor>& tensors) {
  for (auto& entry : tensors) {
    Tensor& gate = entry.second;
    const std::string layer = concat("blk.", entry.first.layer);
    if (gate.name != layer + ".ffn_gate_exps.weight") continue;
    const std::string up_name = layer + ".ffn_up_exps.weight";
    const auto up = std::ranges::find_if(tensors, [&](const auto& each) {
      const Tensor& other = each.second;
      return other.name == up_name && other.format == gate.format && other.shape == gate.shape &&
             other.column_order == gate.column_order;
    });
    if (up == tensors.end()) continue;
    gate = fused(gate, up->second, layer + ".ffn_gate_up_exps.weight");
    tensors.erase(up);
  }
}

}  // namespace tileq
