#include "backends/cuda/backend.h"

#include <cmath>
#include <random>
#include <set>

#include "backends/cpu/backend.h"
#include "backends/cuda/program.h"
#include "base/error.h"
#include "quants/encode.h"

namespace tileq::cuda {
namespace {

// Ragged, and large enough for several steps, warps and blocks.
constexpr int64_t kRows = 40;
constexpr int64_t kExperts = 3;
constexpr int64_t kColumns = 768;
constexpr int64_t kTokenCounts[] = {1, 11, 70};
constexpr int64_t kMostTokens = 70;
constexpr float kOutlier = 50;  // Enough to get a second pass, and too little to hide the others.

// Several times what rounding costs, and far less than any misplaced value does.
constexpr double kMostError = 0.03;

std::vector<float> noise(int64_t count, std::mt19937& engine) {
  std::normal_distribution<float> distribution;
  std::vector<float> values(count);
  for (float& value : values) value = distribution(engine);
  return values;
}

// Any bits are valid codewords, and searching for good ones would take longer than the check.
std::vector<uint8_t> some_rows(const Format& format, int64_t rows, std::mt19937& engine) {
  std::vector<uint8_t> bytes(rows * format.row_bytes(kColumns));
  if (!format.coding.has_codewords()) {
    Encoder(format, kColumns, {.effort = 0}).encode(noise(rows * kColumns, engine), bytes.data());
    return bytes;
  }
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(engine());
  for (int64_t r = 0; r < rows; ++r) {
    uint8_t* row = &bytes[r * format.row_bytes(kColumns)];
    for (int64_t first = 0; first < kColumns; first += kSpanWeights) {
      Terms terms = format.read_terms(row, first, kSpanWeights);
      terms.scale = std::uniform_real_distribution(0.01F, 0.02F)(engine);
      format.write_terms(terms, first, kSpanWeights, row);
    }
  }
  return bytes;
}

}  // namespace

void check_against_cpu(const std::shared_ptr<Device>& device, const Format& format, Use use,
                       const Choices& choices) {
  std::mt19937 engine(1);
  const int64_t matrices = use == Use::kExperts ? kExperts : 1;
  const Tensor matrix = tensor_in_memory("check", format, {kColumns, kRows, matrices},
                                         some_rows(format, matrices * kRows, engine));
  Graph graph;
  const NodeId input = graph.input(kColumns);
  if (use == Use::kExperts) {
    const NodeId route = graph.route({2}, graph.columns({1, kExperts}, input));
    graph.blend(graph.experts({&matrix}, input, route), route);
  } else {
    graph.matmul({.matrix = &matrix, .sensitive = use == Use::kSensitive}, input);
  }
  const Limits limits{kMostTokens, 1, kMostTokens};
  const auto on_cpu =
      cpu::make_backend({.threads = 1, .precision = Precision::kExact})->compile(graph, limits);
  const auto on_device = compile(device, graph, limits, choices, 1);
  for (const int64_t tokens : kTokenCounts) {
    std::vector<float> x = noise(tokens * kColumns, engine);
    x[tokens / 2 * kColumns] = kOutlier;
    const auto expected = on_cpu->run({.count = tokens, .rows = x});
    const auto actual = on_device->run({.count = tokens, .rows = x});
    double difference = 0;
    double total = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      difference += std::pow(actual[i] - expected[i], 2);
      total += std::pow(expected[i], 2);
    }
    if (const double error = std::sqrt(difference / total); !(error <= kMostError)) {
      fail(device->info().name, " disagrees with the CPU, so it will not be used: ", format.name,
           " times ", tokens, " tokens is off by ", 100 * error, '%');
    }
  }
}

namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::shared_ptr<Device> device, const Choices& choices, int threads)
      : device_(std::move(device)), choices_(choices), threads_(threads) {}

  std::string description() const override {
    return concat(device_->info().name, ", ", device_->info().multiprocessors, " multiprocessors, ",
                  choices_.precision == Precision::kExact ? "exact" : "fast", " precision");
  }

  std::unique_ptr<Executor> load(const Graph& graph, const Limits& limits) const override {
    for (const Node& node : graph.nodes()) {
      const auto* matmul = std::get_if<op::Matmul>(&node.op);
      if (matmul == nullptr && !std::holds_alternative<op::Experts>(node.op)) continue;
      const std::pair use(weights_of(node.op)->format, matmul == nullptr   ? Use::kExperts
                                                       : matmul->sensitive ? Use::kSensitive
                                                                           : Use::kPlain);
      if (checked_.contains(use)) continue;
      check_against_cpu(device_, *use.first, use.second, choices_);
      checked_.insert(use);
    }
    return cuda::load(device_, graph, limits, choices_, threads_);
  }

 private:
  std::shared_ptr<Device> device_;
  Choices choices_;
  int threads_;
  mutable std::set<std::pair<const Format*, Use>> checked_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(std::shared_ptr<Device> device, const Choices& choices,
                                      int threads) {
  return std::make_unique<CudaBackend>(std::move(device), choices, threads);
}

}  // namespace tileq::cuda
