#include "pipeline/calibrate/implied.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "ggml/checksums.h"
#include "models/architecture.h"
#include "models/mix.h"
#include "models/model_graph.h"
#include "pipeline/calibrate/factoring.h"
#include "pipeline/evaluate/statistics.h"

namespace tileq {
namespace {

// These were chosen on SmolLM2, where more columns do no better.
constexpr int64_t kStrongColumns = 256;
constexpr Damping kImpliedDamping = {.shrinkage = 0.6F, .floor = 0.01F};
// Importances above this many medians come from a few tokens, such as the first.
constexpr float kMostMedians = 30;

bool is_served(Role role, int effort) {
  if (role == Role::kGate || role == Role::kUp) return effort >= 2;
  return effort >= 1 &&
         (role == Role::kQuery || role == Role::kKey || role == Role::kValue || role == Role::kQkv);
}

// The nodes that are added to another as they are.
std::set<NodeId> addends_in(const Graph& graph) {
  std::set<NodeId> addends;
  for (const Node& node : graph.nodes()) {
    const auto* map = std::get_if<op::Map>(&node.op);
    if (map != nullptr && map->function == Function::kAdd)
      addends.insert(node.inputs.begin(), node.inputs.end());
  }
  return addends;
}

// The residual's covariance, as a lower triangle.
class ResidualSums {
 public:
  explicit ResidualSums(int64_t width) : width_(width), sums_(width * (width + 1) / 2) {}

  void add(const Tensor& writer, std::vector<float> importance, int threads) {
    const float most = kMostMedians * positive_median(importance);
    for (float& each : importance) each = std::min(each, most);
    std::vector<int64_t> order(importance.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t k) { return std::pair(-importance[k], k); });
    const int64_t strong = std::min(kStrongColumns, std::ssize(order));

    std::vector<float> columns(strong * width_);
    parallel_for(threads, width_, [&](int64_t i) {
      const std::vector<float> row = writer.decode(i, 1);
      for (int64_t k = 0; k < strong; ++k)
        columns[k * width_ + i] = row[order[k]] * std::sqrt(importance[order[k]]);
      for (const int64_t k : std::span(order).subspan(strong))
        sums_[place(i, i)] += row[k] * row[k] * importance[k];
    });
    // Not by the backend, whose fused multiply-adds would make the bytes depend on the CPU.
    parallel_for(threads, width_, [&](int64_t i) {
      float* sums = &sums_[place(i, 0)];
      for (const float* column = columns.data(); column < columns.data() + columns.size();
           column += width_) {
        const float own = column[i];
#pragma omp simd
        for (int64_t j = 0; j <= i; ++j) sums[j] += own * column[j];
      }
    });
  }

  // Null if some sum is out of range.
  std::shared_ptr<const Feedback> feedback(const Tensor& gain,
                                           const std::vector<float>& importance) const {
    std::vector<float> factors = finite_vector(&gain);
    const float largest = std::max(std::ranges::max(importance), 1e-30F);
    std::vector<float> variances;
    for (int64_t j = 0; j < width_; ++j) {
      const float sum = sums_[place(j, j)];
      if (!std::isfinite(sum)) return nullptr;
      variances.push_back(importance[j] / largest);
      factors[j] = sum > 1e-30F ? std::copysign(std::sqrt(variances[j] / sum), factors[j]) : 0;
    }
    const auto covariance = [&](int64_t i, int64_t j) {
      return sums_[place(std::max(i, j), std::min(i, j))] * factors[i] * factors[j];
    };
    return std::make_shared<const Feedback>(
        factor_covariance(variances, covariance, kImpliedDamping));
  }

 private:
  static int64_t place(int64_t i, int64_t j) { return i * (i + 1) / 2 + j; }

  int64_t width_;
  std::vector<float> sums_;
};

}  // namespace

ImpliedCovariance::ImpliedCovariance(const ModelData& model, const Importances& importances,
                                     int effort) {
  if (!can_run(model)) return;
  width_ = Hyperparameters::read(model.metadata).width;
  const Graph graph = build_model_graph(model);
  const std::set<NodeId> addends = addends_in(graph);
  NodeId last_norm = -1;
  for (NodeId id = 0; id < std::ssize(graph.nodes()) && width_ % kSliceWeights == 0; ++id) {
    const auto* product = std::get_if<op::Matmul>(&graph.node(id).op);
    const Tensor* matrix = product == nullptr ? nullptr : model.find(product->matrix->name);
    if (matrix == nullptr || !importances.contains(matrix->name)) continue;
    const std::vector<float>& importance = importances.at(matrix->name);
    if (std::ssize(importance) != matrix->columns()) continue;
    const Role role = role_of(model, *matrix);
    if ((role == Role::kAttentionOutput || role == Role::kDown) && matrix->rows() == width_ &&
        addends.contains(id)) {
      steps_.push_back({.writer = matrix, .importance = importance});
    }
    const NodeId input = graph.node(id).inputs[0];
    const auto* norm = std::get_if<op::Norm>(&graph.node(input).op);
    const Tensor* gain = norm == nullptr ? nullptr : model.find(norm->gain->name);
    if (steps_.empty() || !is_served(role, effort) || matrix->columns() != width_ ||
        gain == nullptr || gain->weights() != width_ || !served_.insert(matrix->name).second) {
      continue;
    }
    if (std::exchange(last_norm, input) != input || steps_.back().gain == nullptr)
      steps_.push_back({.gain = gain, .importance = importance});
    steps_.back().readers.push_back(matrix->name);
  }
}

uint64_t ImpliedCovariance::hash() const {
  Hasher hasher;
  for (const Step& step : steps_) hasher.add(step.importance);
  return hasher.hash();
}

void ImpliedCovariance::run(const std::set<std::string>& wanted, int threads,
                            const OnFeedback& on_feedback, int most_at_once) const {
  const auto is_wanted = [&](const std::string& name) { return wanted.contains(name); };
  const auto has_work = [&](const Step& step) {
    return std::ranges::any_of(step.readers, is_wanted);
  };
  int64_t left = std::ranges::count_if(steps_, has_work);
  if (left == 0) return;
  ResidualSums sums(width_);
  std::vector<std::pair<const Step*, ResidualSums>> waiting;
  for (const Step& step : steps_) {
    if (step.writer != nullptr && left > 0) sums.add(*step.writer, step.importance, threads);
    if (!has_work(step)) continue;
    waiting.emplace_back(&step, sums);
    if (--left > 0 && std::ssize(waiting) < std::min(threads, most_at_once)) continue;
    std::vector<std::shared_ptr<const Feedback>> feedbacks(waiting.size());
    parallel_for(threads, std::ssize(waiting), [&](int64_t i) {
      const auto& [reading, own_sums] = waiting[i];
      feedbacks[i] = own_sums.feedback(*reading->gain, reading->importance);
    });
    for (size_t i = 0; i < waiting.size(); ++i) {
      for (const std::string& name : waiting[i].first->readers) {
        if (is_wanted(name)) on_feedback(name, feedbacks[i]);
      }
    }
    waiting.clear();
  }
}

}  // namespace tileq
