#include <cmath>
#include <numbers>

#include "backends/cuda/device_cache.h"
#include "backends/cuda/latent_step.h"
#include "backends/cuda/step.h"
#include "base/arithmetic.h"

namespace tileq::cuda {
namespace {

Step step_for(const op::Input& /*input*/, const Node& /*node*/, Builder& /*builder*/) { return {}; }

Step step_for(const op::Map& map, const Node& node, Builder& /*builder*/) {
  return [map, width = static_cast<int>(node.width)](const Pass& pass) {
    pass.device.launch(pass.device.kernels().map, plan_each_value(pass.rows, width),
                       {pass.in[0], pass.in[1], pass.out, width, map.function, map.parameter});
  };
}

Step step_for(const op::Columns& columns, const Node& node, Builder& /*builder*/) {
  return [columns, pieces = node.width / columns.count](const Pass& pass) {
    pass.device.launch(pass.device.kernels().copy,
                       plan_each_value(pass.rows * pieces, columns.count),
                       {pass.in[0] + columns.first, pass.out, static_cast<int>(columns.count),
                        static_cast<int>(columns.piece)});
  };
}

Step step_for(const op::Concat& /*concat*/, const Node& node, Builder& builder) {
  return [left = builder.width(node.inputs[0]),
          width = static_cast<int>(node.width)](const Pass& pass) {
    pass.device.launch(pass.device.kernels().concat, plan_each_value(pass.rows, width),
                       {pass.in[0], pass.in[1], pass.out, left, width});
  };
}

Step step_for(const op::OutputRows& /*output_rows*/, const Node& node, Builder& /*builder*/) {
  return [width = static_cast<int>(node.width)](const Pass& pass) {
    pass.device.launch(pass.device.kernels().copy, plan_each_value(pass.rows, width),
                       {pass.in[0], pass.out, width, width, pass.batch.output_tokens});
  };
}

Step step_for(const op::Gather& gather, const Node& node, Builder& builder) {
  const bool is_routed = node.inputs.size() > 1;
  const int used = is_routed ? builder.width(node.inputs[1]) / 2 : 1;
  const int stride = is_routed ? static_cast<int>(gather.columns) : builder.width(node.inputs[0]);
  return [=, sources = builder.constants(std::as_bytes(std::span(gather.sources))),
          width = static_cast<int>(node.width) / used,
          sharing = builder.width(node.inputs[0]) == stride ? used : 1](const Pass& pass) {
    pass.device.launch(pass.device.kernels().gather, plan_each_value(pass.rows * used, width),
                       {pass.in[0], sources->as<int32_t>(), pass.out, width, stride,
                        is_routed ? pass.in[1] : nullptr, used, sharing});
  };
}

Step step_for(const op::Embed& embed, const Node& node, Builder& builder) {
  return [table = builder.matrix(*embed.table), by_position = embed.by_position,
          width = node.width](const Pass& pass) {
    pass.device.launch(pass.device.kernels().embed, plan_each_value(pass.rows, width),
                       {table->view(), table->layout(),
                        by_position ? pass.batch.positions : pass.batch.tokens, pass.out});
  };
}

Step step_for(const op::Norm& norm, const Node& node, Builder& builder) {
  const auto length = static_cast<int>(norm.gain->columns());
  const auto warps = static_cast<int>(std::min<int64_t>(kNormWarps, ceil_div(length, 128)));
  return [=, gain = builder.vector(norm.gain), bias = builder.vector(norm.bias),
          pieces = node.width / length, epsilon = norm.epsilon,
          centered = norm.centered](const Pass& pass) {
    pass.device.launch(
        pass.device.kernels().norm, {{pass.rows * pieces}, warps * kWarpLanes, 2 * kNormWarps * 4},
        {pass.in[0], gain->as<float>(), bias->as<float>(), pass.out, length, epsilon, centered});
  };
}

Step step_for(const op::GateRows& gate, const Node& node, Builder& builder) {
  const int length = builder.width(node.inputs[0]);
  const auto warps =
      static_cast<int>(std::min<int64_t>(kPieceThreads / kWarpLanes, ceil_div(length, 128)));
  return [=, vector = builder.vector(gate.vector),
          width = static_cast<int>(node.width)](const Pass& pass) {
    pass.device.launch(pass.device.kernels().gate_rows,
                       {{pass.rows}, warps * kWarpLanes, 4 * warps},
                       {pass.in[0], vector->as<float>(), pass.in[1], pass.out, length, width});
  };
}

Step step_for(const op::Matmul& matmul, const Node& node, Builder& builder) {
  const auto matrix = builder.factor(*matmul.matrix, node.inputs[0]);
  builder.need([matrix, shape = Shape{node}, sensitive = matmul.sensitive](Workspace& workspace) {
    workspace.multiplier.reserve(*matrix, workspace.most_rows(shape), sensitive);
  });
  return [matrix, bias = builder.vector(matmul.bias), input = node.inputs[0],
          sensitive = matmul.sensitive](const Pass& pass) {
    const MatmulPlan plan = pass.multiplier.plan(*matrix, pass.rows, sensitive);
    const Quantized needed{input, plan.method};
    if (std::exchange(pass.quantized, needed) != needed) {
      pass.multiplier.quantize(*matrix, plan.method, pass.in[0], pass.rows);
    }
    pass.multiplier.multiply(*matrix, plan, pass.rows, bias->as<float>(), pass.out);
  };
}

Step step_for(const op::Route& route, const Node& node, Builder& builder) {
  return [experts = builder.width(node.inputs[0]), used = static_cast<int>(route.used),
          rule = route.rule, bias = builder.vector(route.bias),
          scales = builder.vector(route.scales)](const Pass& pass) {
    pass.device.launch(
        pass.device.kernels().route, {{pass.rows}, kWarpLanes, 4 * (experts + rule.groups)},
        {pass.in[0], pass.out, experts, used, rule, bias->as<float>(), scales->as<float>()});
  };
}

Step step_for(const op::GivenRoute& route, const Node& node, Builder& /*builder*/) {
  return [experts = static_cast<int>(route.experts),
          used = static_cast<int>(node.experts_used())](const Pass& pass) {
    pass.device.launch(pass.device.kernels().given_route, plan_each_value(pass.rows, used),
                       {pass.in[0], pass.in[1], pass.out, experts, used});
  };
}

Step step_for(const op::Experts& experts, const Node& node, Builder& builder) {
  const auto stack = builder.factor(*experts.stack, node.inputs[0]);
  const int used = builder.width(node.inputs[1]) / 2;
  builder.need([stack, used, shape = Shape{node}](Workspace& workspace) {
    workspace.multiplier.reserve(*stack, {workspace.most_rows(shape), stack->matrices(), used});
  });
  const int sharing = builder.width(node.inputs[0]) == stack->view().columns ? used : 1;
  return [=, inputs = node.inputs, bias = builder.vector(experts.bias)](const Pass& pass) {
    const Routing routing{pass.rows, stack->matrices(), used};
    const MatmulPlan plan = pass.multiplier.plan(*stack, routing);
    const Quantized needed{inputs[0],          plan.method,           inputs[1],
                           stack->view().rows, plan.segment_tokens(), sharing};
    if (std::exchange(pass.quantized, needed) != needed) {
      pass.multiplier.sort_and_quantize(*stack, plan, routing, pass.in[1], pass.in[0], sharing);
    }
    pass.multiplier.multiply(*stack, plan, routing.pairs(), nullptr, pass.out);
    if (bias->as<float>() == nullptr) return;
    const int rows = stack->view().rows;
    pass.device.launch(pass.device.kernels().add_expert_bias,
                       plan_each_value(routing.pairs(), rows),
                       {bias->as<float>(), pass.in[1], pass.out, rows, used});
  };
}

Step step_for(const op::Blend& /*blend*/, const Node& node, Builder& builder) {
  return [width = static_cast<int>(node.width),
          used = builder.width(node.inputs[1]) / 2](const Pass& pass) {
    pass.device.launch(pass.device.kernels().blend, plan_each_value(pass.rows, width),
                       {pass.in[0], pass.in[1], pass.out, width, used});
  };
}

Step step_for(const op::Angles& angles, const Node& /*node*/, Builder& builder) {
  return [frequencies = builder.floats(angles.frequencies), magnitude = angles.magnitude,
          pairs = static_cast<int>(angles.frequencies.size())](const Pass& pass) {
    pass.device.launch(
        pass.device.kernels().angles, plan_each_value(pass.rows, pairs),
        {frequencies->as<float>(), pass.batch.positions, pass.out, pairs, magnitude});
  };
}

Step step_for(const op::Rope& rope, const Node& node, Builder& builder) {
  return [rope, width = builder.width(node.inputs[0]),
          head_pairs = static_cast<int>(rope.head_size / 2),
          pairs = builder.width(node.inputs[1]) / 2](const Pass& pass) {
    pass.device.launch(
        pass.device.kernels().rope, plan_each_value(pass.rows, width / 2),
        {pass.in[0], pass.in[1], pass.out, width, head_pairs, pairs, rope.adjacent_pairs});
  };
}

// The arguments that are the same in every run.
AttentionArguments shape_of(const op::Attention& attention, const Node& node, Builder& builder) {
  static_assert(kMaxHeadSize >= tileq::kMaxHeadSize);
  AttentionArguments shape{};
  shape.head_size = static_cast<int>(attention.head_size);
  shape.heads = builder.width(node.inputs[0]) / shape.head_size;
  shape.key_heads = builder.width(node.inputs[1]) / shape.head_size;
  shape.padded_size = padded_head_size(shape.head_size);
  const double scale = attention.scale != 0 ? attention.scale : 1 / std::sqrt(shape.head_size);
  shape.score_scale = static_cast<float>(std::numbers::log2e * scale);
  shape.soft_cap = std::numbers::log2e_v<float> * std::min(attention.soft_cap, 1e30F);  // Finite.
  shape.chunked = attention.chunked;
  shape.temperature = attention.temperature;
  return shape;
}

Step step_for(const op::Attention& attention, const Node& node, Builder& builder) {
  const AttentionArguments shape = shape_of(attention, node, builder);
  std::vector<float> sinks = finite_vector(attention.sinks);
  for (float& sink : sinks) sink *= std::numbers::log2e_v<float>;
  builder.need([shape](Workspace& workspace) {
    workspace.scratch_bytes = std::max(
        workspace.scratch_bytes,
        attention_workspace_bytes(shape, workspace.limits.batch, workspace.device->info()));
  });
  const NamedStates::Use cache = builder.named_states.use(attention.cache_name, [&] {
    return builder.add_state<DeviceCache>(
        CacheShape{shape.key_heads, shape.head_size, attention.window, attention.cache_name});
  });
  return [shape, sinks = builder.floats(sinks), cache](const Pass& pass) {
    AttentionArguments a = shape;
    a.queries = pass.in[0];
    a.keys = pass.in[1];
    a.values = pass.in[2];
    a.cache = pass.state<DeviceCache>(cache.index).view();
    a.sinks = sinks->as<float>();
    a.batch = pass.batch;
    a.out = pass.out;
    a.workspace = pass.scratch;
    a.tokens = static_cast<int>(pass.rows);
    const AttentionPlan plan = plan_attention(a, pass.parts, pass.longest_part, pass.device.info());
    a.part_blocks = static_cast<int>(plan.launch.grid.x / pass.parts);
    a.query_tiles = plan.query_tiles;
    a.splits = static_cast<int>(plan.launch.grid.z);
    const KernelTable& kernels = pass.device.kernels();
    if (cache.is_first) {
      pass.device.launch(
          kernels.store_in_cache,
          {{pass.rows, ceil_div(a.key_heads, kStoreWarps)}, kStoreWarps * kWarpLanes}, a);
    }
    pass.device.launch(kernels.attend(a.padded_size), plan.launch, a);
    if (a.splits > 1) {
      pass.device.launch(kernels.merge_attention, plan_each_value(pass.rows * a.heads, a.head_size),
                         a);
    }
  };
}

Step step_for(const op::Watch& watch, const Node& node, Builder& builder) {
  return
      [watch, width = builder.width(node.inputs[0]),
       route_width = node.inputs.size() > 1 ? builder.width(node.inputs[1]) : 0](const Pass& pass) {
        std::vector<float> rows(pass.rows * width);
        std::vector<float> routes(pass.rows * route_width);
        pass.device.download(rows.data(), pass.in[0], 4 * std::ssize(rows));
        if (!routes.empty())
          pass.device.download(routes.data(), pass.in[1], 4 * std::ssize(routes));
        pass.device.finish();
        watch.show(pass.rows, rows, routes);
      };
}

}  // namespace

Step make_step(const Node& node, Builder& builder) {
  return std::visit([&](const auto& op) { return step_for(op, node, builder); }, node.op);
}

}  // namespace tileq::cuda
