#include "models/blocks/builder.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "models/architecture.h"

namespace tileq {

Tensor stand_in(const std::string& name, std::vector<int64_t> shape) {
  const int64_t columns = shape[0];
  return {name, &format_named("F32"), std::move(shape),
          [columns](int64_t /*first*/, int64_t count, uint8_t* out) {
            const std::vector<float> ones(count * columns, 1);
            std::memcpy(out, ones.data(), ones.size() * sizeof(float));
          }};
}

Builder::Builder(const ModelData& model, Purpose purpose, int64_t context, Watcher watcher)
    : keys(model.metadata),
      shape(Hyperparameters::read(keys)),
      model_(model),
      purpose_(purpose),
      context_(context),
      watcher_(std::move(watcher)) {}

bool Builder::has(std::string_view name) const {
  return model_.find(std::string(prefix_).append(name)) != nullptr;
}

const Tensor* Builder::tensor(std::string_view name, const std::vector<int64_t>& wanted) {
  const std::string whole_name = std::string(prefix_).append(name);
  if (purpose_ == Purpose::kList && !has(name)) {
    const Tensor& made = stand_ins_.emplace_back(stand_in(whole_name, wanted));
    concerning("tensor " + whole_name, [&] { check_shape(made); });
    return &made;
  }
  const Tensor& found = model_.tensor(whole_name);
  if (purpose_ == Purpose::kRun) found.check_decodable();
  const auto size = [&](size_t axis) { return axis < wanted.size() ? wanted[axis] : 1; };
  if (found.columns() != size(0) || found.matrix_rows() != size(1) || found.matrices() != size(2)) {
    fail("tensor ", whole_name, " is ", shape_text(found.shape),
         ", but the model's settings call for ", shape_text(wanted));
  }
  used_.insert(&found);
  return found.format->is_foreign ? &stand_ins_.emplace_back(stand_in(whole_name, wanted)) : &found;
}

const Tensor* Builder::bias(std::string_view stem, int64_t length, Bias need) {
  const std::string name = std::string(stem) + ".bias";
  return need == Bias::kRequired || has(name) ? tensor(name, {length}) : nullptr;
}

const Tensor* Builder::constant(int64_t length, float value) {
  return graph.hold(tensor_in_memory("constant", {length}, std::vector<float>(length, value)));
}

void Builder::watch(const Tensor& matrix, NodeId x, std::optional<NodeId> route) {
  if (!watcher_) return;
  auto wanted = watcher_(matrix, {x, route ? graph.experts_used(*route) : 0});
  if (!wanted) return;
  // One matrix that stands for a stack meets the rows of all its parts.
  if (route && matrix.matrices() == 1) {
    wanted->see = [see = wanted->see](int64_t /*expert*/, std::span<const float> row) {
      see(0, row);
    };
  }
  graph.watch(*wanted, x, route);
}

NodeId Builder::matmul(const op::Matmul& product, NodeId x) {
  watch(*product.matrix, x);
  return graph.matmul(product, x);
}

NodeId Builder::linear(std::string_view stem, NodeId x, int64_t rows, Bias need) {
  const Tensor* matrix = tensor(std::string(stem) + ".weight", {graph.width(x), rows});
  return matmul({matrix, bias(stem, rows, need)}, x);
}

NodeId Builder::experts(const op::Experts& product, NodeId x, NodeId route) {
  watch(*product.stack, x, route);
  return graph.experts(product, x, route);
}

std::vector<float> Builder::rope_divisors(const Rope& rope, int64_t pairs) {
  const auto read = [&](const char* name) {
    std::vector<float> divisors = finite_vector(tensor(name, {pairs}));
    for (const float divisor : divisors) {
      if (divisor <= 0) fail("tensor ", name, " holds ", divisor, ", but must be positive");
    }
    return divisors;
  };
  const bool is_long = rope.scaling == RopeScaling::kLongRope || has("rope_factors_long.weight") ||
                       has("rope_factors_short.weight");
  if (rope.scaling == RopeScaling::kNone || (!is_long && !has("rope_freqs.weight")))
    return std::vector<float>(pairs, 1);
  if (!is_long) return read("rope_freqs.weight");

  const auto short_factors = read("rope_factors_short.weight");
  const auto long_factors = read("rope_factors_long.weight");
  if (rope.original_context == 0) {
    fail("LongRoPE needs the key ", shape.key("rope.scaling.original_context_length"));
  }
  // One set serves the whole run, since keys in the cache cannot be turned again.
  return context_ > rope.original_context ? long_factors : short_factors;
}

const Builder::Angles* Builder::find_angles(const Layer& user) const {
  const auto found = std::ranges::find_if(angles_, [&](const Angles& each) {
    return each.rope == user.rope && each.head_size == user.head_size;
  });
  return found == angles_.end() ? nullptr : &*found;
}

void Builder::prepare_angles(const Layer& user) {
  if (!user.rope || find_angles(user) != nullptr) return;
  const Rope& rope = *user.rope;
  const double reach = static_cast<double>(context_) / static_cast<double>(shape.context);
  const std::vector<float> divisors = rope_divisors(rope, rope.pairs(user.head_size));
  angles_.push_back({rope, user.head_size,
                     graph.angles(rope_frequencies(rope, reach, divisors), rope_magnitude(rope))});
}

NodeId Builder::angles() const {
  const Angles* found = find_angles(layer);
  if (found == nullptr) fail("layer ", layer.index, " has no RoPE");
  return found->node;
}

void Builder::begin_layer(const Layer& next) {
  layer = next;
  prefix_ = concat("blk.", layer.index, '.');
  graph.begin_layer(residual);
}

void Builder::refuse_unused_tensors() const {
  std::set<std::string> carried;
  for (int64_t i = 0; i < shape.prediction_layers; ++i)
    carried.insert(concat("blk.", shape.layers + i));
  for (const Tensor& each : model_.tensors()) {
    if (!used_.contains(&each) && !carried.contains(each.name.substr(0, each.name.find('.', 4)))) {
      fail("tensor ", each.name, " has no place in this ", shape.architecture->name, " model");
    }
  }
}

}  // namespace tileq
