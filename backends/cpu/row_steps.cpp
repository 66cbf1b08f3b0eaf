// The steps that treat each token's row, or each value, on its own.
#include <algorithm>
#include <cmath>

#include "backends/cpu/step.h"
#include "ggml/kernel_form.h"

namespace tileq::cpu {

Step make_step(const op::Embed& embed, const Node& node, Builder& builder) {
  return for_each_row(node, [table = builder.matrix(*embed.table), by_position = embed.by_position](
                                const Pass& pass, int64_t row, std::span<float> out) {
    table->decode_row(by_position ? pass.batch.positions[row] : pass.batch.tokens[row], out);
  });
}

Step make_step(const op::Norm& norm, const Node& node, Builder& builder) {
  return for_each_row(
      node, [normalize = builder.kernels.floats.normalize, gain = builder.vector(norm.gain),
             bias = builder.vector(norm.bias), epsilon = norm.epsilon,
             centered = norm.centered](const Pass& pass, int64_t row, std::span<float> out) {
        const float* x = pass.in[0] + row * std::ssize(out);
        for (size_t i = 0; i < out.size(); i += gain.size()) {
          normalize(x + i, gain.data(), bias.empty() ? nullptr : bias.data(), std::ssize(gain),
                    epsilon, centered, &out[i]);
        }
      });
}

Step make_step(const op::Map& map, const Node& node, Builder& builder) {
  return [map, kernel = builder.kernels.floats.map, width = node.width,
          last = node.inputs.size() - 1](const Pass& pass) {
    constexpr int64_t kItemValues = 8192;
    const int64_t total = pass.rows * width;
    pass.thread.worker.for_each(ceil_div(total, kItemValues), [&](int64_t item) {
      const int64_t first = item * kItemValues;
      kernel(map.function, map.parameter, pass.in[0] + first, pass.in[last] + first,
             std::min(kItemValues, total - first), pass.out + first);
    });
  };
}

Step make_step(const op::GateRows& gate, const Node& node, Builder& builder) {
  return for_each_row(node, [dot = builder.kernels.floats.dot, map = builder.kernels.floats.map,
                             vector = builder.vector(gate.vector)](const Pass& pass, int64_t row,
                                                                   std::span<float> out) {
    const float score =
        dot(pass.in[0] + row * std::ssize(vector), vector.data(), std::ssize(vector));
    const float* y = pass.in[1] + row * std::ssize(out);
    map(Function::kScale, 1 / (1 + std::exp(-score)), y, y, std::ssize(out), out.data());
  });
}

Step make_step(const op::Angles& angles, const Node& node, Builder& /*builder*/) {
  return for_each_row(node, [angles](const Pass& pass, int64_t row, std::span<float> out) {
    const size_t pairs = angles.frequencies.size();
    for (size_t i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(pass.batch.positions[row]) * angles.frequencies[i];
      out[i] = angles.magnitude * std::cos(angle);
      out[pairs + i] = angles.magnitude * std::sin(angle);
    }
  });
}

Step make_step(const op::Rope& rope, const Node& node, Builder& builder) {
  return for_each_row(
      node, [rotate = builder.kernels.floats.rotate, rotated = builder.width(node.inputs[1]), rope](
                const Pass& pass, int64_t row, std::span<float> out) {
        for (int64_t i = 0; i < std::ssize(out); i += rope.head_size) {
          const float* head = pass.in[0] + row * std::ssize(out) + i;
          rotate(head, pass.in[1] + row * rotated, rotated / 2, rope.adjacent_pairs, &out[i]);
          std::copy(head + rotated, head + rope.head_size, &out[i] + rotated);
        }
      });
}

Step make_step(const op::Columns& columns, const Node& node, Builder& builder) {
  return for_each_row(node, [columns, stride = builder.width(node.inputs[0])](
                                const Pass& pass, int64_t row, std::span<float> out) {
    const float* x = pass.in[0] + row * stride + columns.first;
    for (int64_t i = 0; i < std::ssize(out); i += columns.count, x += columns.piece)
      std::copy_n(x, columns.count, &out[i]);
  });
}

Step make_step(const op::Concat& /*concat*/, const Node& node, Builder& builder) {
  return for_each_row(node, [left = builder.width(node.inputs[0])](const Pass& pass, int64_t row,
                                                                   std::span<float> out) {
    const int64_t right = std::ssize(out) - left;
    std::copy_n(pass.in[0] + row * left, left, out.data());
    std::copy_n(pass.in[1] + row * right, right, &out[left]);
  });
}

Step make_step(const op::OutputRows& /*output_rows*/, const Node& node, Builder& /*builder*/) {
  return for_each_row(node, [](const Pass& pass, int64_t row, std::span<float> out) {
    std::copy_n(pass.in[0] + pass.batch.output_tokens[row] * std::ssize(out), out.size(),
                out.begin());
  });
}

Step make_step(const op::Gather& gather, const Node& node, Builder& builder) {
  builder.weight_bytes += std::ssize(gather.sources) * int64_t{sizeof(int32_t)};
  const bool is_routed = node.inputs.size() > 1;
  const int64_t used = is_routed ? builder.width(node.inputs[1]) / 2 : 1;
  const int64_t stride = builder.width(node.inputs[0]);
  return for_each_row(node, [=, sources = gather.sources, width = node.width / used,
                             slot_stride = stride == gather.columns ? 0 : gather.columns](
                                const Pass& pass, int64_t row, std::span<float> out) {
    for (int64_t slot = 0; slot < used; ++slot) {
      const auto expert = is_routed ? static_cast<int64_t>(pass.in[1][2 * row * used + slot]) : 0;
      gather_row(std::span(sources).subspan(expert * width, width),
                 pass.in[0] + row * stride + slot * slot_stride, &out[slot * width]);
    }
  });
}

Step make_step(const op::Watch& watch, const Node& node, Builder& builder) {
  return
      [watch, width = builder.width(node.inputs[0]),
       route_width = node.inputs.size() > 1 ? builder.width(node.inputs[1]) : 0](const Pass& pass) {
        pass.thread.worker.for_each(1, [&](int64_t /*item*/) {
          watch.show(pass.rows, std::span(pass.in[0], pass.rows * width),
                     std::span(pass.in[1], pass.rows * route_width));
        });
      };
}

}  // namespace tileq::cpu
