#include "pipeline/quantize/padding.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "base/arithmetic.h"
#include "models/model_graph.h"
#include "models/text/text.h"

namespace tileq {
namespace {

// The widths before and after.
class PaddedWidths {
 public:
  explicit PaddedWidths(const Metadata& keys)
      : prefix_(keys.text("general.architecture", "") + '.'),
        expert_(keys.integer(prefix_ + "expert_feed_forward_length", 0, INT32_MAX, 0)),
        shared_experts_(keys.integer(prefix_ + "expert_shared_count", 0, INT32_MAX, 1)) {}

  // Engines take a shared expert's width to be that of so many routed ones, where it was before.
  int64_t of(int64_t width, bool is_shared) const {
    if (is_shared && width == shared_experts_ * expert_)
      return shared_experts_ * round_up(expert_, kSpanWeights);
    return round_up(width, kSpanWeights);
  }

  void set_keys(Metadata& keys) const {
    for (const std::string_view kind : {"", "expert_", "expert_shared_"}) {
      const std::string key = concat(prefix_, kind, "feed_forward_length");
      const Value* value = keys.find(key);
      if (value == nullptr) continue;
      if (value->type() != ValueType::kArray) {
        const int64_t width = of(keys.integer(key, 0, INT32_MAX), kind == "expert_shared_");
        keys.set(key, Value::integer(value->type(), width));
        continue;
      }
      std::vector<int32_t> widths;
      for (const int64_t width : keys.integers(key, INT32_MAX))
        widths.push_back(static_cast<int32_t>(of(width, false)));
      keys.set(key, Value::array(widths));
    }
  }

 private:
  std::string prefix_;
  int64_t expert_;
  int64_t shared_experts_;
};

bool is_in_shared_expert(const Tensor& tensor) {
  return tensor.name.find("_shexp.") != std::string::npos;
}

// One in which bytes of zero can be added, and stand for weights of zero.
Tensor paddable(const Tensor& tensor) {
  if (tensor.format->is_foreign || tensor.format->is_interleaved())
    fail("tensor ", tensor.name, " is ", tensor.format->name, ", which cannot be padded");
  return tensor.format->is_grouped() ? as_floats(tensor) : tensor;
}

// A row may hold several networks' neurons: a bias has the gate's and then the other half's.
Tensor with_longer_rows(const Tensor& source, int64_t width, int64_t padded) {
  const int64_t parts = source.columns() / width;
  const int64_t before = source.row_bytes() / parts;
  Tensor result = source;
  result.shape[0] = parts * padded;
  const int64_t after = result.row_bytes() / parts;
  result.read_rows = [=](int64_t first, int64_t count, uint8_t* out) {
    const std::vector<uint8_t> bytes = source.read(first, count);
    std::fill_n(out, count * parts * after, 0);
    for (int64_t i = 0; i < count * parts; ++i)
      std::copy_n(&bytes[i * before], before, out + i * after);
  };
  return result;
}

// After every `width` rows, so in each expert, and in each half of a fused matrix.
Tensor with_more_rows(const Tensor& source, int64_t width, int64_t padded) {
  Tensor result = source;
  result.shape[1] = source.shape[1] / width * padded;
  result.read_rows = [=](int64_t first, int64_t count, uint8_t* out) {
    const int64_t stride = source.row_bytes();
    std::fill_n(out, count * stride, 0);
    for (int64_t part = first / padded; part * padded < first + count; ++part) {
      const int64_t start = std::max(first, part * padded);
      const int64_t end = std::min(first + count, part * padded + width);
      if (start < end)
        source.read_rows(start - part * (padded - width), end - start,
                         out + (start - first) * stride);
    }
  };
  return result;
}

// The matrix whose columns are the neurons that `tensor` has to do with. Null if there is none.
const Tensor* down_matrix_of(const ModelData& model, const Tensor& tensor) {
  if (tensor.name.ends_with(".weight") || tensor.name.ends_with(".bias")) {
    const std::string weight = replace_all(tensor.name, ".bias", ".weight");
    for (const char* stem : {".ffn_gate_up", ".ffn_gate", ".ffn_up"}) {
      if (weight.find(stem) != std::string::npos)
        return model.find(replace_all(weight, stem, ".ffn_down"));
    }
  }
  const bool is_down = tensor.name.find(".ffn_down") != std::string::npos;
  return is_down && tensor.name.ends_with(".weight") ? &tensor : nullptr;
}

}  // namespace

ModelData with_padded_feed_forward(const ModelData& model, Monitor& monitor) {
  return concerning("--pad-feed-forward", [&] {
    build_model_graph(model);
    const PaddedWidths widths(model.metadata);
    ModelData result;
    result.metadata = model.metadata;
    result.files = model.files;
    result.shards = model.shards;
    widths.set_keys(result.metadata);
    std::set<std::string> changes;
    for (const Tensor& tensor : model.tensors()) {
      const Tensor* down = down_matrix_of(model, tensor);
      const int64_t width = down == nullptr ? 0 : down->columns();
      const int64_t padded = widths.of(width, is_in_shared_expert(tensor));
      if (width == 0 || padded == width) {
        result.add(tensor);
        continue;
      }
      const bool is_along_rows = &tensor == down || tensor.name.ends_with(".bias");
      if ((is_along_rows ? tensor.columns() : tensor.matrix_rows()) % width != 0)
        fail("tensor ", tensor.name, " does not match the width of ", down->name);
      result.add(
          (is_along_rows ? with_longer_rows : with_more_rows)(paddable(tensor), width, padded));
      changes.insert(concat("from ", width, " to ", padded));
    }
    build_model_graph(result);
    monitor.log(changes.empty() ? "no feed-forward width needs padding"
                                : fmt::format("padding the feed-forward width with zeros, {}",
                                              fmt::join(changes, " and ")));
    return result;
  });
}

void pad_imatrix(const ModelData& model, Imatrix& imatrix) {
  constexpr double kShare = 1e-6;  // Columns of no importance would be fitted as if unweighted.
  const PaddedWidths widths(model.metadata);
  for (auto& [name, entry] : imatrix.entries) {
    const Tensor* down = model.find(name);
    if (down == nullptr || down_matrix_of(model, *down) != down) continue;
    const int64_t width = down->columns();
    if (width * down->matrices() != std::ssize(entry.sums)) continue;
    const int64_t padded = widths.of(width, is_in_shared_expert(*down));
    std::vector<double> sums;
    for (auto part = entry.sums.begin(); part != entry.sums.end(); part += width) {
      sums.insert(sums.end(), part, part + width);
      sums.insert(sums.end(), padded - width,
                  kShare * std::accumulate(part, part + width, 0.0) / static_cast<double>(width));
    }
    entry.sums = std::move(sums);
  }
}

}  // namespace tileq
