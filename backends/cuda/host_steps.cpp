// The steps that stop for the host: watches, and products with matrices that it keeps.
#include "backends/cuda/step.h"

namespace tileq::cuda {
namespace {

// Brings a step's inputs, of which there are at most two, to the host.
class Download {
 public:
  Download(const Node& node, Builder& builder) : count_(node.inputs.size()) {
    for (size_t i = 0; i < count_; ++i) widths_.at(i) = builder.width(node.inputs[i]);
    builder.stops_for_host = true;
    builder.need([floats = widths_[0] + widths_[1], shape = Shape{node}](Workspace& workspace) {
      workspace.host_bytes =
          std::max(workspace.host_bytes, 4 * floats * workspace.most_rows(shape));
    });
  }

  size_t count() const { return count_; }

  std::array<std::span<const float>, 2> operator()(const Pass& pass) const {
    std::array<std::span<const float>, 2> rows;
    auto* to = reinterpret_cast<float*>(pass.host.rows.get());
    for (size_t i = 0; i < count_; to += rows[i++].size()) {
      rows[i] = {to, static_cast<size_t>(pass.rows * widths_[i])};
      pass.device.download(to, pass.in[i], 4 * std::ssize(rows[i]));
    }
    pass.device.finish();
    return rows;
  }

 private:
  size_t count_;
  std::array<int64_t, 2> widths_{};
};

// The node as it was before it was fused, with an op::Input for each of its inputs.
Graph graph_of(const Node& node, const Builder& builder) {
  Graph graph;
  if (const auto* embed = std::get_if<op::Embed>(&node.op)) {
    graph.embed(*embed);
    return graph;
  }
  const NodeId x = graph.input(builder.width(node.inputs[0]));
  const auto* experts = std::get_if<op::Experts>(&node.op);
  NodeId route = -1;
  if (experts != nullptr) {
    const int64_t used = builder.width(node.inputs[1]) / 2;
    const NodeId given = graph.input(2 * used);
    const NodeId indices = graph.columns({0, used}, given);
    route = graph.given_route({experts->stack->matrices()}, indices,
                              graph.columns({used, used}, given));
  }
  const auto product = [&](op::Matmul own) {
    // An earlier node has put x in the order of the stored columns.
    Tensor stored = *own.matrix;
    stored.column_order.clear();
    own.matrix = graph.hold(std::move(stored));
    return experts != nullptr ? graph.experts({own.matrix, own.bias}, x, route)
                              : graph.matmul(own, x);
  };
  const NodeId first = product(experts != nullptr ? op::Matmul{experts->stack, experts->bias}
                                                  : std::get<op::Matmul>(node.op));
  if (node.second && node.finish) graph.map(*node.finish, first, product(*node.second));
  return graph;
}

// How many tokens it takes before the matrix is sent to the device.
int64_t least_streamed(const Node& node, const Builder& builder) {
  if (builder.place_of(node) != Place::kStreamed || node.inputs.empty()) return INT64_MAX;
  if (node.inputs.size() == 1) return kLeastStreamedTokens;
  return kLeastStreamedTokens * weights_of(node.op)->matrices() /
         (builder.width(node.inputs[1]) / 2);
}

}  // namespace

Step step_for(const op::Watch& watch, const Node& node, Builder& builder) {
  return [watch, download = Download(node, builder)](const Pass& pass) {
    const auto [rows, routes] = download(pass);
    watch.show(pass.rows, rows, routes);
  };
}

Step step_on_host(const Node& node, Builder& builder) {
  const int64_t least = least_streamed(node, builder);
  Step streamed;
  if ((node.outputs_only ? builder.limits().outputs : builder.limits().batch) >= least) {
    const auto* experts = std::get_if<op::Experts>(&node.op);
    streamed = experts != nullptr ? step_for(*experts, node, builder)
                                  : step_for(std::get<op::Matmul>(node.op), node, builder);
  }
  return [least, streamed, download = Download(node, builder),
          index = builder.add_host_graph(graph_of(node, builder))](const Pass& pass) {
    if (streamed && pass.rows >= least) return streamed(pass);
    const std::array inputs = download(pass);
    // Only embeddings look at more of a batch than its size.
    CheckedBatch batch = *pass.host.batch;
    if (pass.rows != batch.count()) batch.positions = batch.output_tokens;
    batch.inputs = std::span(inputs).first(download.count());
    const std::span<const float> result = pass.host.executors[index]->run(batch);
    pass.device.upload(pass.out, result.data(), 4 * std::ssize(result));
  };
}

}  // namespace tileq::cuda
