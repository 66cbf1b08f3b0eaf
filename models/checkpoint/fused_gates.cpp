#include "models/checkpoint/fused_gates.h"

#include <algorithm>

#include "models/conventions.h"

namespace tileq {
namespace {

Tensor stacked(const Tensor& top, const Tensor& bottom) {
  Tensor both = bottom;
  both.shape = {top.columns(), top.rows() + bottom.rows()};
  both.read_rows = [top, bottom](int64_t first, int64_t count, uint8_t* out) {
    const int64_t above = std::clamp<int64_t>(top.rows() - first, 0, count);
    if (above > 0) top.read_rows(first, above, out);
    if (above < count) {
      bottom.read_rows(first + above - top.rows(), count - above, out + above * top.row_bytes());
    }
  };
  return both;
}

}  // namespace

bool wants_fused_gates(const ModelData& model) {
  return conventions_of(model.metadata).engines_refuse("blk.0.ffn_gate.weight");
}

ModelData fuse_gates(const ModelData& model) {
  const auto stem_of = [](const Tensor& tensor) {
    return tensor.name.substr(0, tensor.name.rfind('.'));
  };
  std::map<std::string, int> tensors_by_stem;
  for (const Tensor& tensor : model.tensors()) ++tensors_by_stem[stem_of(tensor)];

  ModelData fused;
  fused.metadata = model.metadata;
  fused.files = model.files;
  fused.warnings = model.warnings;
  for (const Tensor& tensor : model.tensors()) {
    const std::string stem = stem_of(tensor);
    const std::string layer = stem.substr(0, stem.rfind('.'));
    const Tensor* gate = model.find(layer + ".ffn_gate.weight");
    const Tensor* up = model.find(layer + ".ffn_up.weight");
    const bool fuses = gate != nullptr && up != nullptr && gate->format == up->format &&
                       gate->shape == up->shape && gate->column_order == up->column_order &&
                       tensors_by_stem[stem_of(*gate)] == 1 && tensors_by_stem[stem_of(*up)] == 1;
    if (fuses && &tensor == gate) continue;
    fused.add(fuses && &tensor == up ? stacked(*gate, *up) : tensor);
  }
  return fused;
}

}  // namespace tileq
