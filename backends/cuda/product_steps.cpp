// The steps of matmuls and experts, with all that is fused with them.
#include <cmath>
#include <numbers>

#include "backends/cuda/step.h"
#include "ggml/fusion.h"

namespace tileq::cuda {
namespace {

static_assert(kMaxSiblings <= kGemvParts && kMaxAddends <= 2);

Gate gate_for(const op::Map& map) {
  constexpr float kToBase2 = -std::numbers::log2e_v<float>;
  if (map.function == Function::kClampedSwiglu)
    return {kToBase2 * kClampedSwigluSlope, 0, map.parameter, 1};
  if (map.function == Function::kGeglu)
    return {kToBase2 * kGeluSlope, kToBase2 * kGeluSlope * kGeluCubic, INFINITY, 0};
  return {kToBase2, 0, INFINITY, 0};
}

Weights weights_for(const Node& node) {
  return {weights_of(node.op), node.second ? node.second->matrix : nullptr,
          node.finish && !node.second};
}

// One of the matrices of a step.
struct Product {
  Product(const Node& node, const op::Matmul& first, int operand, Builder& builder)
      : matrix(builder.factor(weights_for(node), operand)),
        bias(builder.floats(
            matrix->arrange_bias(first.bias, node.second ? node.second->bias : nullptr))),
        gate(node.finish ? gate_for(*node.finish) : Gate{}),
        width(static_cast<int>(weights_for(node).rows())),
        sensitive(first.sensitive),
        is_streamed(builder.place_of(node) != Place::kDevice) {
    if (!is_streamed) return;
    builder.need([bytes = matrix->bytes()](Workspace& workspace) {
      workspace.scratch_bytes = std::max(workspace.scratch_bytes, bytes);
    });
  }

  // A matrix that is streamed is on its way once this returns.
  Factor factor(const Pass& pass, float* out, int stride, Addends addends = {}) const {
    return {matrix.get(),
            is_streamed ? matrix->stream(pass.device, reinterpret_cast<uint8_t*>(pass.scratch))
                        : matrix->view(),
            {out, width, stride, bias->as<float>(), gate, addends},
            sensitive};
  }

  std::shared_ptr<const Matrix> matrix;
  std::shared_ptr<const Constants> bias;
  Gate gate;
  int width;
  bool sensitive;
  bool is_streamed;
};

}  // namespace

Step step_for(const op::Matmul& /*matmul*/, const Node& node, Builder& builder) {
  const int name = builder.operand_name(node);
  std::vector<Product> products;
  for (const Node& each : node.siblings.empty() ? std::span(&node, 1) : std::span(node.siblings)) {
    const Product& own = products.emplace_back(each, std::get<op::Matmul>(each.op), name, builder);
    builder.need([own, shape = Shape{node}](Workspace& workspace) {
      workspace.multiplier.reserve(*own.matrix, workspace.most_rows(shape), own.sensitive);
    });
  }
  const int blended = adds_blend(node) ? builder.width(node.inputs[2]) / 2 : 0;
  return [products, name, blended, source = builder.source(node, 0), addends = AddendInputs(node),
          width = static_cast<int>(node.width),
          is_routed = builder.is_routed_next(node)](const Pass& pass) {
    std::array<Factor, kGemvParts> factors{};
    float* out = pass.out;
    for (size_t i = 0; i < products.size(); out += products[i++].width)
      factors[i] = products[i].factor(pass, out, width, addends.of(pass));
    const Vectors x = source.vectors(pass);
    pass.multiplier.start(
        {x.rows, x.norm}, pass.rows, std::span(factors).first(products.size()), name,
        blended > 0 ? BlendView{pass.in[1], pass.in[2], width, blended} : BlendView{});
    if (!is_routed) pass.multiplier.finish();
  };
}

Step step_for(const op::Experts& experts, const Node& node, Builder& builder) {
  const int name = builder.operand_name(node);
  const Product product(node, {experts.stack, experts.bias}, name, builder);
  const int used = builder.width(node.inputs[1]) / 2;
  builder.need([stack = product.matrix, used, shape = Shape{node}](Workspace& workspace) {
    workspace.multiplier.reserve(*stack, {workspace.most_rows(shape), stack->matrices(), used});
  });
  return [product, name, used, source = builder.source(node, 0)](const Pass& pass) {
    const Factor factor = product.factor(pass, pass.out, product.width);
    const Vectors x = source.vectors(pass);
    pass.multiplier.start({x.rows, x.norm, pass.in[1], used, source.width == factor.view.columns},
                          pass.rows, {&factor, 1}, name);
    pass.multiplier.finish();
  };
}

}  // namespace tileq::cuda
