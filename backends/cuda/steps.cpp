// The steps that are one small kernel each.
#include "backends/cuda/step.h"
#include "base/arithmetic.h"

namespace tileq::cuda {
namespace {

Step step_for(const op::Input& /*input*/, const Node& /*node*/, Builder& /*builder*/) { return {}; }

Step step_for(const op::Map& map, const Node& node, Builder& builder) {
  const auto last = static_cast<int>(node.inputs.size()) - 1;
  return [map, a = builder.source(node, 0), b = builder.source(node, last)](const Pass& pass) {
    pass.device.launch(pass.device.kernels().map, plan_each_value(pass.rows, a.width),
                       {a.rows(pass), b.input > 0 ? b.rows(pass) : Rows{}, pass.out, a.width,
                        map.function, map.parameter});
  };
}

Step step_for(const op::Columns& columns, const Node& node, Builder& builder) {
  return [columns, x = builder.source(node, 0),
          width = static_cast<int>(node.width)](const Pass& pass) {
    const Rows whole = x.rows(pass);
    pass.device.launch(pass.device.kernels().copy, plan_each_value(pass.rows, width),
                       {{whole.first + columns.first, whole.stride, static_cast<int>(columns.count),
                         static_cast<int>(columns.piece)},
                        pass.out,
                        width});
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
                       {{pass.in[0], width}, pass.out, width, pass.batch.output_tokens});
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
  return [table = builder.matrix({embed.table}), by_position = embed.by_position,
          width = node.width](const Pass& pass) {
    pass.device.launch(pass.device.kernels().embed, plan_each_value(pass.rows, width),
                       {table->view(), table->layout(),
                        by_position ? pass.batch.positions : pass.batch.tokens, pass.out});
  };
}

Step step_for(const op::Norm& norm, const Node& node, Builder& builder) {
  const auto length = static_cast<int>(norm.gain->columns());
  const auto warps = static_cast<int>(std::min<int64_t>(kNormWarps, ceil_div(length, 128)));
  const std::optional<op::Map> finish = node.finish;
  const Source gate = finish ? builder.source(node, 1) : Source();
  return [=, x = builder.source(node, 0), weights = builder.norm(norm),
          addends = AddendInputs(node)](const Pass& pass) {
    NormArguments a{x.rows(pass), weights.view(),   pass.out,
                    length,       x.width / length, addends.of(pass)};
    if (finish) {
      a.gate = gate.rows(pass);
      a.function = finish->function;
      a.parameter = finish->parameter;
    }
    pass.device.launch(pass.device.kernels().norm,
                       {{pass.rows * a.pieces}, warps * kWarpLanes, kNormBytes}, a);
  };
}

Step step_for(const op::GateRows& gate, const Node& node, Builder& builder) {
  const Source source = builder.source(node, 0);
  const auto warps =
      static_cast<int>(std::min<int64_t>(kPieceThreads / kWarpLanes, ceil_div(source.width, 128)));
  return [=, vector = builder.vector(gate.vector),
          width = static_cast<int>(node.width)](const Pass& pass) {
    const Vectors x = source.vectors(pass);
    pass.device.launch(
        pass.device.kernels().gate_rows, {{pass.rows}, warps * kWarpLanes, kNormBytes + 4 * warps},
        {x.rows, x.norm, vector->as<float>(), pass.in[1], pass.out, source.width, width});
  };
}

Step step_for(const op::Route& route, const Node& node, Builder& builder) {
  builder.need(
      [](Workspace& workspace) { workspace.counters = std::max<int64_t>(workspace.counters, 1); });
  return [scores = builder.source(node, 0), used = static_cast<int>(route.used), rule = route.rule,
          bias = builder.vector(route.bias),
          scales = builder.vector(route.scales)](const Pass& pass) {
    const RouteArguments a{scores.rows(pass), pass.out,           scores.width, used, rule,
                           bias->as<float>(), scales->as<float>()};
    if (pass.multiplier.finish_with(a, pass.counters)) return;
    pass.device.launch(pass.device.kernels().route, {{pass.rows}, kWarpLanes, a.shared_bytes()}, a);
  };
}

Step step_for(const op::GivenRoute& route, const Node& node, Builder& /*builder*/) {
  return [experts = static_cast<int>(route.experts),
          used = static_cast<int>(node.experts_used())](const Pass& pass) {
    pass.device.launch(pass.device.kernels().given_route, plan_each_value(pass.rows, used),
                       {pass.in[0], pass.in[1], pass.out, experts, used});
  };
}

Step step_for(const op::EveryExpert& every, const Node& node, Builder& builder) {
  return [route = builder.floats(every.route()),
          width = static_cast<int>(node.width)](const Pass& pass) {
    pass.device.launch(pass.device.kernels().copy, plan_each_value(pass.rows, width),
                       {{route->as<float>(), 0}, pass.out, width});
  };
}

Step step_for(const op::Blend& /*blend*/, const Node& node, Builder& builder) {
  return [width = static_cast<int>(node.width), used = builder.width(node.inputs[1]) / 2,
          addends = AddendInputs(node)](const Pass& pass) {
    pass.device.launch(pass.device.kernels().blend, plan_each_value(pass.rows, width),
                       {{pass.in[0], pass.in[1], width, used}, pass.out, addends.of(pass)});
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
  return [rope, x = builder.source(node, 0),
          pairs = builder.width(node.inputs[1]) / 2](const Pass& pass) {
    pass.device.launch(pass.device.kernels().rope, plan_each_value(pass.rows, x.width),
                       {x.rows(pass),
                        {pass.in[1], pairs, rope.adjacent_pairs},
                        pass.out,
                        x.width,
                        static_cast<int>(rope.head_size)});
  };
}

}  // namespace

Step make_step(const Node& node, Builder& builder) {
  if (builder.place_of(node) != Place::kDevice) return step_on_host(node, builder);
  return std::visit([&](const auto& op) { return step_for(op, node, builder); }, node.op);
}

}  // namespace tileq::cuda
