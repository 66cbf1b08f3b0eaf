#include "pipeline/calibrate/layerwise.h"

#include <cmath>

#include "base/parallel.h"
#include "models/mix.h"
#include "models/model_graph.h"
#include "pipeline/evaluate/statistics.h"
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

// A few tokens, such as the first, can have inputs thousands of times the others'. Their residual
// is as much larger, and norms then shrink their errors, so they must not outweigh all the rest.
void limit_rows(std::span<float> rows, size_t width) {
  constexpr float kLongestRow = 64;  // In medians of the squared length.
  std::vector<float> squares(rows.size() / width);
  for (size_t i = 0; i < squares.size(); ++i) {
    const float* row = &rows[i * width];
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t j = 0; j < width; ++j) sum += row[j] * row[j];
    squares[i] = sum;
  }
  const float most = kLongestRow * positive_median(squares);
  for (size_t i = 0; i < squares.size() && most > 0; ++i) {
    if (!(squares[i] > most && std::isfinite(squares[i]))) continue;
    const float factor = std::sqrt(most / squares[i]);
    for (float& value : rows.subspan(i * width, width)) value *= factor;
  }
}

// Integer kernels are twice as fast, and the quantized model will meet inputs as noisy.
GraphStage with_rounded_matrices(const GraphStage& stage) {
  const Format& format = format_named("Q5_0");
  GraphStage result = stage;
  for (const Node& node : result.nodes()) {
    const Tensor* matrix = weights_of(node.op);
    const auto* product = std::get_if<op::Matmul>(&node.op);
    if (matrix == nullptr || matrix->format->is_coded() || !format.fits(matrix->columns()) ||
        std::holds_alternative<op::Embed>(node.op) || (product != nullptr && product->sensitive)) {
      continue;
    }
    const auto encode = [matrix, &format](int64_t first, int64_t count, uint8_t* out) {
      concerning("tensor " + matrix->name, [&] {
        Encoder(format, matrix->columns(), {.effort = 0})
            .encode(matrix->decode(first, count), out, first);
      });
    };
    result.replace(*matrix, *result.hold({matrix->name, &format, matrix->shape, encode}));
  }
  return result;
}

}  // namespace

LayerwiseCalibration::LayerwiseCalibration(const ModelData& model, const Calibration& calibration,
                                           const std::set<std::string>& wanted)
    : calibration_(calibration) {
  std::map<std::pair<NodeId, bool>, Input*> by_node;  // And by whether it is for experts.
  std::set<NodeId> attended;
  const auto watcher = [&](const Tensor& matrix, MatrixInput from) -> std::optional<op::Watch> {
    const Role role = role_of(model, matrix);
    if (role == Role::kKey || role == Role::kValue || role == Role::kQkv)
      attended.insert(from.node);
    if (!wanted.contains(matrix.name)) return {};
    Input*& known = by_node[{from.node, from.experts_used > 0}];
    if (known == nullptr) known = &inputs_.emplace_back();
    Input& input = *known;
    input.matrices.push_back(&matrix);
    if (input.matrices.size() > 1) return {};
    input.rows_per_token = std::max<int64_t>(1, from.experts_used);
    const auto see = [&input](int64_t expert, std::span<const float> row) {
      input.rows.insert(input.rows.end(), row.begin(), row.end());
      input.experts.push_back(expert);
    };
    return op::Watch{see, matrix.columns()};
  };
  graph_ = build_model_graph(model, calibration.text.context, watcher);
  // Most heads attend to the first token from every other, so an error in its key or value reaches
  // them all. It counts as much as the rest of its chunk.
  for (const auto& [from, input] : by_node) {
    if (attended.contains(from.first) && !from.second)
      input->first_row_factor = std::sqrt(static_cast<float>(calibration.text.context));
  }
}

void LayerwiseCalibration::Input::add_rows(int threads) {
  const size_t width = matrices[0]->columns();
  limit_rows(rows, width);
  if (sums.size() == 1) {
    for (float& value : std::span(rows).first(width)) value *= first_row_factor;
    sums[0].add(rows, threads);
  } else {
    parallel_for(threads, std::ssize(sums), [&](int64_t expert) {
      std::vector<float> own;
      for (size_t i = 0; i < experts.size(); ++i) {
        const float* row = &rows[i * width];
        if (experts[i] == expert) own.insert(own.end(), row, row + width);
      }
      if (!own.empty()) sums[expert].add(own, 1);
    });
  }
  rows.clear();
  experts.clear();
}

// They are at hand, and nothing needs the head's results.
void LayerwiseCalibration::add_head_inputs(Input& input) const {
  const size_t chunk = calibration_.text.context * input.matrices[0]->columns();
  for (size_t first = 0; first < rows_.residual.size(); first += chunk) {
    input.sums[0].add(std::span(rows_.residual).subspan(first, chunk), calibration_.threads);
  }
}

LayerwiseCalibration::Feedbacks LayerwiseCalibration::factor(std::span<Input* const> inputs) {
  std::vector<Stack> stacks;
  std::vector<std::pair<size_t, size_t>> jobs;
  for (const Input* input : inputs) {
    std::vector<double> counts;
    for (const Covariance& sums : input->sums) {
      if (sums.tokens() > 0) jobs.emplace_back(stacks.size(), counts.size());
      counts.push_back(static_cast<double>(sums.tokens()));
    }
    stacks.emplace_back(counts.size());
    if (counts.size() > 1) coverage_[input->matrices[0]->name] = counts;
  }
  // The last is the widest, so it starts first.
  parallel_for(calibration_.threads, std::ssize(jobs), [&](int64_t turn) {
    const auto [i, expert] = jobs[jobs.size() - 1 - turn];
    const Tensor& matrix = *inputs[i]->matrices[0];
    const Covariance sums = std::move(inputs[i]->sums[expert]);
    stacks[i][expert] = concerning("tensor " + matrix.name, [&] {
      return std::make_shared<const Feedback>(sums.feedback(damping(matrix, sums.tokens())));
    });
  });
  Feedbacks feedbacks;
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (const Tensor* matrix : inputs[i]->matrices) feedbacks[matrix->name] = stacks[i];
  }
  return feedbacks;
}

LayerwiseCalibration::Feedbacks LayerwiseCalibration::advance() {
  const GraphStage stage = graph_.stage(stage_++);
  std::vector<Input*> watched;
  for (const Node& node : stage.nodes()) {
    if (!std::holds_alternative<op::Watch>(node.op)) continue;
    Input& input = *watched.emplace_back(&inputs_[watched.size()]);
    const Tensor& matrix = *input.matrices[0];
    const int64_t rows = calibration_.text.context * input.rows_per_token;
    input.rows.reserve(rows * matrix.columns());
    input.experts.reserve(rows);
    for (int64_t i = 0; i < matrix.matrices(); ++i)
      input.sums.emplace_back(matrix.columns(), calibration_.backend);
  }
  if (stage_ < graph_.stages()) {
    const bool is_exact = calibration_.precision == Precision::kExact;
    StageRunner(is_exact ? stage : with_rounded_matrices(stage), calibration_).advance(rows_, [&] {
      for (Input* input : watched) input->add_rows(calibration_.threads);
    });
  } else {
    for (Input* input : watched) add_head_inputs(*input);
  }
  Feedbacks feedbacks = factor(watched);
  inputs_.erase(inputs_.begin(), inputs_.begin() + std::ssize(watched));
  return feedbacks;
}

}  // namespace tileq
