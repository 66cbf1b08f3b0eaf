#include "pipeline/sweep/part_work.h"

#include "models/random_weights.h"
#include "pipeline/sweep/memory.h"

namespace tileq {
namespace {

constexpr int64_t kSampleWeights = 4 << 20;

// Its first rows, in memory.
Tensor sample_of(const Tensor& matrix) {
  const int64_t rows =
      std::min(matrix.rows(), std::max<int64_t>(64, kSampleWeights / matrix.columns()));
  return tensor_in_memory(matrix.name, *matrix.format, {matrix.columns(), rows},
                          matrix.read(0, rows));
}

std::unique_ptr<Program> load_product(const Tensor& matrix, int64_t tokens,
                                      const Backend& backend) {
  Graph graph;
  graph.matmul({&matrix}, graph.input(matrix.columns()));
  return backend.compile(graph, {tokens, tokens, tokens});
}

double packing_rate(const Tensor& matrix, const Backend& backend) {
  const Tensor sample = sample_of(matrix);
  const Stopwatch watch;
  load_product(sample, 1, backend);
  return watch.seconds() / static_cast<double>(sample.bytes());
}

}  // namespace

double rows_per_chunk(const GraphPart& part, const TextBatches& text) {
  const auto tokens =
      static_cast<double>(part.takes_outputs ? text.chunk_outputs() : text.chunk_tokens());
  if (part.kind != GraphPart::Kind::kExperts) return tokens;
  return tokens * static_cast<double>(part.groups.used * part.experts()) /
         static_cast<double>(part.groups.experts);
}

double multiply_adds(const GraphPart& part, const TextBatches& text) {
  // Unpacking a matrix takes as long as multiplying it by about so many tokens.
  constexpr double kUnpacking = 12;
  // And writing a value to the work folder and reading it back, as so many multiply-adds.
  constexpr double kKeeping = 150;
  const Graph& graph = part.graph;
  double total = 0;
  for (const Node& node : graph.nodes()) {
    const double rows =
        node.outputs_only ? static_cast<double>(text.chunk_outputs()) : rows_per_chunk(part, text);
    if (const Tensor* matrix = weights_of(node.op); matrix != nullptr && !node.inputs.empty()) {
      total += rows * static_cast<double>(node.width * matrix->columns()) +
               kUnpacking * static_cast<double>(matrix->weights());
    } else if (std::holds_alternative<op::Attention>(node.op) ||
               std::holds_alternative<op::LatentAttention>(node.op)) {
      total += rows * static_cast<double>(text.chunk_tokens() * node.width);
    }
  }
  for (const GraphPart::Value& value : part.yields)
    total += kKeeping * rows_per_chunk(part, text) * static_cast<double>(value.width);
  return total;
}

const Tensor* largest_matrix(const GraphPart& part) {
  const Tensor* largest = nullptr;
  for (const Node& node : part.graph.nodes()) {
    const Tensor* matrix = node.inputs.empty() ? nullptr : weights_of(node.op);
    if (matrix != nullptr && (largest == nullptr || matrix->weights() > largest->weights()))
      largest = matrix;
  }
  return largest;
}

double reading_rate(const Tensor& tensor) {
  constexpr int64_t kSampleBytes = 64 << 20;
  const int64_t rows = std::clamp<int64_t>(kSampleBytes / tensor.row_bytes(), 1, tensor.rows());
  const Stopwatch watch;
  for (int64_t first = tensor.rows() - rows; first < tensor.rows();
       first += tensor.rows_per_piece()) {
    tensor.read(first, std::min(tensor.rows_per_piece(), tensor.rows() - first));
  }
  return watch.seconds() / static_cast<double>(rows * tensor.row_bytes());
}

double product_rate(const Tensor& matrix, int64_t tokens, const Backend& backend) {
  const Tensor sample = sample_of(matrix);
  const std::unique_ptr<Program> program = load_product(sample, tokens, backend);
  std::vector<float> rows(tokens * sample.columns());
  fill_gaussian(rows, 1);
  std::vector<double> times;
  for (int i = 0; i < 5; ++i) {
    const Stopwatch watch;
    program->run({.count = tokens, .rows = rows});
    times.push_back(watch.seconds());
  }
  return median(times) / static_cast<double>(tokens * sample.weights());
}

Work loading_work(const GraphPart& part, const Backend& backend) {
  Work work{"loading", static_cast<double>(weight_bytes(part))};
  if (const Tensor* matrix = largest_matrix(part))
    work.sample = [matrix, &backend] {
      return reading_rate(*matrix) + packing_rate(*matrix, backend);
    };
  return work;
}

Work running_work(const GraphPart& part, const TextBatches& text, const Backend& backend,
                  int64_t chunks) {
  Work work{"running", multiply_adds(part, text) * static_cast<double>(chunks)};
  if (const Tensor* matrix = largest_matrix(part)) {
    work.sample = [matrix, &text, &backend] {
      return product_rate(*matrix, std::min<int64_t>(text.limits().batch, 512), backend);
    };
  }
  return work;
}

}  // namespace tileq
