#include "pipeline/calibrate/layerwise.h"

#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "models/mix.h"
#include "models/model_graph.h"
#include "models/random_weights.h"
#include "pipeline/sweep/memory.h"
#include "pipeline/sweep/part_work.h"
#include "quants/encode.h"

namespace tileq {
namespace {

// See Covariance::feedback. Tied embeddings are also looked up, where every direction counts.
constexpr float kDamping = 0.05F;
constexpr float kTiedDamping = 0.3F;
// An expert's variances may come from a handful of tokens, so they are blended with this many that
// favour no column.
constexpr float kPriorTokens = 16;

float damping(const Tensor& matrix, int64_t tokens) {
  if (matrix.name == "token_embd.weight") return kTiedDamping;
  return kDamping + (matrix.matrices() > 1 ? kPriorTokens / static_cast<float>(tokens) : 0);
}

// Integer kernels are twice as fast, and the quantized model will meet inputs as noisy.
Tensor rounded(const Tensor& matrix) {
  const Format& format = format_named("Q5_0");
  if (matrix.format->is_coded() || !format.fits(matrix.columns())) return matrix;
  const auto encode = [&matrix, &format](int64_t first, int64_t count, uint8_t* out) {
    concerning("tensor " + matrix.name, [&] {
      Encoder(format, matrix.columns(), {.effort = 0})
          .encode(matrix.decode(first, count), out, first);
    });
  };
  return {matrix.name, &format, matrix.shape, encode};
}

Graph graph_to_run(const GraphPart& part, Precision precision) {
  Graph graph = part.graph;
  for (const Node& node : part.graph.nodes()) {
    const Tensor* matrix = weights_of(node.op);
    const auto* product = std::get_if<op::Matmul>(&node.op);
    if (precision == Precision::kExact || matrix == nullptr ||
        std::holds_alternative<op::Embed>(node.op) || (product != nullptr && product->sensitive)) {
      continue;
    }
    graph.replace(*matrix, *graph.hold(rounded(*matrix)));
  }
  return graph;
}

// Those of the input's stack that are in the part.
int64_t matrices_in(const GraphPart& part, const MatrixInputs& input) {
  return part.kind == GraphPart::Kind::kExperts ? part.experts() : input.matrices[0]->matrices();
}

// Factoring takes a third of the cube of the width in multiply-adds, and as long as this many for
// each entry to lay the matrix out.
double factoring_cost(int64_t width) {
  constexpr double kLayingOut = 500;
  const auto n = static_cast<double>(width);
  return n * n * (n / 3 + kLayingOut);
}

double factoring_rate(int64_t width, const Calibration& calibration) {
  Covariance covariance(width, calibration.backend);
  std::vector<float> rows(32 * width);
  fill_gaussian(rows, 1);
  covariance.add(rows, calibration.threads);
  const Stopwatch watch;
  covariance.feedback(kDamping);
  return watch.seconds() / factoring_cost(width);
}

}  // namespace

// Every matrix is watched, wanted or not, since a watch changes which steps are fused.
LayerwiseCalibration::LayerwiseCalibration(const ModelData& model, const Calibration& calibration,
                                           const std::set<std::string>& wanted)
    : calibration_(calibration), text_(TextBatches::whole(calibration.text)) {
  std::map<std::pair<NodeId, bool>, MatrixInputs*> by_node;  // And by whether it is for experts.
  const auto watcher = [&](const Tensor& matrix, MatrixInput from) -> std::optional<op::Watch> {
    MatrixInputs*& known = by_node[{from.node, from.experts_used > 0}];
    const bool is_new = known == nullptr;
    if (is_new) known = &inputs_.emplace_back();
    MatrixInputs& input = *known;
    if (wanted.contains(matrix.name)) input.matrices.push_back(&matrix);
    input.rows_per_token = std::max<int64_t>(1, from.experts_used);
    // Most heads attend to the first token from every other, so an error in its key or value
    // reaches them all. It counts as much as the rest of its chunk.
    if (const Role role = role_of(model, matrix);
        from.experts_used == 0 &&
        (role == Role::kKey || role == Role::kValue || role == Role::kQkv))
      input.first_row_factor = std::sqrt(static_cast<float>(calibration.text.context));
    if (!is_new) return {};
    const auto see = [&input](int64_t expert, std::span<const float> row) {
      input.see(expert, row);
    };
    return op::Watch{see, matrix.columns()};
  };
  graph_ = build_model_graph(model, calibration.text.context, watcher);
  auto input = inputs_.begin();
  for (NodeId id = 0; id < std::ssize(graph_.nodes()); ++id) {
    if (!std::holds_alternative<op::Watch>(graph_.node(id).op)) continue;
    if (!input->matrices.empty()) by_watch_[id] = &*input;
    ++input;
  }
}

std::vector<MatrixInputs*> LayerwiseCalibration::inputs_of(const GraphPart& part) const {
  std::vector<MatrixInputs*> inputs;
  for (const NodeId id : part.watches) {
    if (by_watch_.contains(id)) inputs.push_back(by_watch_.at(id));
  }
  return inputs;
}

std::vector<const Tensor*> LayerwiseCalibration::served(const GraphPart& part) const {
  std::vector<const Tensor*> matrices;
  for (const MatrixInputs* input : inputs_of(part))
    matrices.insert(matrices.end(), input->matrices.begin(), input->matrices.end());
  return matrices;
}

int64_t LayerwiseCalibration::bytes(const GraphPart& part, int threads) const {
  int64_t sums = 0;
  std::vector<int64_t> squares;
  for (const MatrixInputs* input : inputs_of(part)) {
    sums += input->bytes(matrices_in(part, *input), text_.chunk_tokens());
    squares.insert(squares.end(), matrices_in(part, *input), input->width() * input->width());
  }
  // Each thread that factors holds a square of floats, and a triangle beside its covariance.
  std::ranges::sort(squares, std::greater());
  squares.resize(threads);
  const int64_t factoring = 6 * std::reduce(squares.begin(), squares.end());
  if (is_head(part)) return sums + factoring;
  GraphPart loaded = part;
  loaded.graph = graph_to_run(part, calibration_.precision);
  return sums +
         std::max(factoring, runner_bytes(loaded, text_.limits(), std::ssize(text_.tokens())));
}

Work LayerwiseCalibration::running(const GraphPart& part) const {
  // A covariance is half a square, and its kernels are half as fast as those of rounded weights.
  const double share = calibration_.precision == Precision::kExact ? 0.5 : 1;
  double each = is_head(part) ? 0 : multiply_adds(part, text_);
  for (const MatrixInputs* input : inputs_of(part)) {
    const int64_t rows = part.kind == GraphPart::Kind::kExperts ? 1 : input->rows_per_token;
    each += share * rows_per_chunk(part, text_) *
            static_cast<double>(rows * input->width() * input->width());
  }
  Work work{"calibrating", each * static_cast<double>(text_.chunks())};
  if (const Tensor* matrix = largest_matrix(part)) {
    work.sample = [this, matrix] {
      return product_rate(calibration_.precision == Precision::kExact ? *matrix : rounded(*matrix),
                          std::min<int64_t>(text_.chunk_tokens(), 512), calibration_.backend);
    };
  }
  return work;
}

// Each covariance is one thread's work.
Work LayerwiseCalibration::factoring(const GraphPart& part, int threads) const {
  double all = 0;
  int64_t widest = 0;
  for (const MatrixInputs* input : inputs_of(part)) {
    all += factoring_cost(input->width()) * static_cast<double>(matrices_in(part, *input));
    widest = std::max(widest, input->width());
  }
  Work work{"factoring", std::max(all / threads, factoring_cost(widest))};
  if (widest > 0) {
    work.sample = [this, widest] {
      return factoring_rate(std::min<int64_t>(widest, 2048), calibration_);
    };
  }
  return work;
}

Relay::Cost LayerwiseCalibration::cost(const GraphPart& part) const {
  constexpr double kFactoringSlowness = 4;  // Against the int8 kernels.
  return {running(part).units, kFactoringSlowness * factoring(part, 1).units};
}

void LayerwiseCalibration::plan(const GraphPart& part, Forecast& forecast) const {
  forecast.plan(running(part));
  forecast.plan(factoring(part, calibration_.threads));
  if (is_head(part)) return;
  Work loading = loading_work(part, calibration_.backend);
  if (const Tensor* matrix = largest_matrix(part);
      matrix != nullptr && calibration_.precision != Precision::kExact) {
    loading.sample = [this, matrix, plain = loading.sample] {
      const Tensor encoded = rounded(*matrix);
      const int64_t rows = std::min(matrix->rows(), matrix->rows_per_piece());
      const Stopwatch watch;
      encoded.read(0, rows, calibration_.threads);
      const double seconds = watch.seconds();
      return plain() + seconds / static_cast<double>(rows * matrix->row_bytes());
    };
  }
  forecast.plan(loading);
}

LayerwiseCalibration::Feedbacks LayerwiseCalibration::factor(
    const std::vector<MatrixInputs*>& inputs) {
  std::vector<Stack> stacks;
  std::vector<std::pair<size_t, MatrixInputs::Sums>> jobs;
  for (MatrixInputs* input : inputs) {
    const Tensor& matrix = *input->matrices[0];
    for (MatrixInputs::Sums& sums : input->close(calibration_.threads)) {
      if (matrix.matrices() > 1) {
        coverage_[matrix.name].resize(matrix.matrices());
        coverage_[matrix.name][sums.matrix] = static_cast<double>(sums.covariance.tokens());
      }
      if (sums.covariance.tokens() > 0) jobs.emplace_back(stacks.size(), std::move(sums));
    }
    stacks.emplace_back(matrix.matrices());
  }
  // The last is the widest, so it starts first.
  parallel_for(calibration_.threads, std::ssize(jobs), [&](int64_t turn) {
    auto& [i, sums] = jobs[jobs.size() - 1 - turn];
    const Tensor& matrix = *inputs[i]->matrices[0];
    const Covariance covariance = std::move(sums.covariance);
    stacks[i][sums.matrix] = concerning("tensor " + matrix.name, [&] {
      return std::make_shared<const Feedback>(
          covariance.feedback(damping(matrix, covariance.tokens())));
    });
  });
  Feedbacks feedbacks;
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (const Tensor* matrix : inputs[i]->matrices) feedbacks[matrix->name] = stacks[i];
  }
  return feedbacks;
}

LayerwiseCalibration::Feedbacks LayerwiseCalibration::run(const GraphPart& part, TextRows& rows,
                                                          Forecast& forecast,
                                                          const BatchCalls& calls) {
  const int threads = calibration_.threads;
  const std::vector<MatrixInputs*> inputs = inputs_of(part);
  for (MatrixInputs* input : inputs) {
    input->open(part.first_expert, matrices_in(part, *input), text_.chunk_tokens(),
                calibration_.backend);
  }
  // The head's inputs are at hand, and nothing needs its results.
  std::unique_ptr<PartRunner> runner;
  if (!is_head(part)) {
    runner = std::make_unique<PartRunner>(part, graph_to_run(part, calibration_.precision), text_,
                                          calibration_.backend);
    forecast.done(loading_work(part, calibration_.backend));
  }
  const Work work = running(part);
  for (int64_t batch = 0; batch < text_.count(); ++batch) {
    calls.before();
    if (runner) runner->advance(batch, rows);
    for (MatrixInputs* input : inputs) {
      if (runner) {
        input->end_chunk(threads);
      } else {
        input->add_as_they_are(rows.get(part.takes[0].id, batch), threads);
      }
    }
    forecast.done(work, 1.0 / static_cast<double>(text_.count()));
    calls.after();
  }
  runner.reset();
  Feedbacks feedbacks = factor(inputs);
  forecast.done(factoring(part, calibration_.threads));
  return feedbacks;
}

}  // namespace tileq
