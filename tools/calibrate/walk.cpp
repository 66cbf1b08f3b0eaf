#include "tools/calibrate/walk.h"

#include "base/parallel.h"
#include "tools/calibrate/covariance.h"
#include "tools/models/model_graph.h"

namespace tileq {
namespace {

// See Covariance::feedback. Tied embeddings are also looked up, where every direction counts.
constexpr float kEvenness = 0.01F;
constexpr float kTiedEvenness = 0.3F;

}  // namespace

StageRunner::StageRunner(const Graph& stage, const Calibration& calibration)
    : calibration_(calibration), width_(stage.nodes().back().width) {
  const int64_t context = calibration.text.context;
  program_ = calibration.backend.compile(stage, {context, context, context});
}

void StageRunner::advance(std::vector<float>& rows, const std::function<void()>& after_chunk) {
  const Chunks& text = calibration_.text;
  const bool is_first = rows.empty();
  rows.resize(text.tokens.size() * width_);
  for (int64_t i = 0; i < text.count(); ++i) {
    const auto own = std::span(rows).subspan(i * text.context * width_, text.context * width_);
    std::ranges::copy(program_->run({.count = text.context,
                                     .outputs = text.context,
                                     .tokens = text.chunk(i),
                                     .rows = own.first(is_first ? 0 : own.size())}),
                      own.begin());
    if (after_chunk) after_chunk();
    if (calibration_.on_chunk) calibration_.on_chunk();
  }
}

CalibrationWalk::CalibrationWalk(const ModelData& model, const Calibration& calibration,
                                 const std::set<std::string>& wanted)
    : calibration_(calibration) {
  graph_ = build_model_graph(model, calibration.text.context,
                             [&](const Tensor& matrix, NodeId id) -> std::optional<op::Watch> {
                               if (!wanted.contains(matrix.name)) return {};
                               Input& input = inputs_[id];
                               input.matrices.push_back(&matrix);
                               if (input.matrices.size() > 1) return {};
                               return op::Watch{[&input](std::span<const float> rows) {
                                 std::ranges::copy(rows, input.rows.begin());
                               }};
                             });
}

CalibrationWalk::Feedbacks CalibrationWalk::advance() {
  const Graph stage = graph_.stage(stage_++);
  const int64_t context = calibration_.text.context;
  // Watches are in the order of their inputs.
  std::vector<std::pair<Input*, Covariance>> sums;
  auto next = inputs_.begin();
  for (const Node& node : stage.nodes()) {
    if (!std::holds_alternative<op::Watch>(node.op)) continue;
    const int64_t width = stage.width(node.inputs[0]);
    next->second.rows.resize(context * width);
    sums.emplace_back(&next++->second, width);
  }
  if (stage_ < graph_.stages()) {
    StageRunner(stage, calibration_).advance(rows_, [&] {
      for (auto& [input, covariance] : sums) covariance.add(input->rows, calibration_.threads);
    });
  } else {
    // The head's inputs are at hand, and nothing needs its results.
    for (auto& [input, covariance] : sums) {
      for (size_t first = 0; first < rows_.size(); first += input->rows.size()) {
        covariance.add(std::span(rows_).subspan(first, input->rows.size()), calibration_.threads);
      }
    }
  }

  std::vector<std::shared_ptr<const Feedback>> made(sums.size());
  // The last is the widest, so it starts first.
  parallel_for(calibration_.threads, std::ssize(sums), [&](int64_t turn) {
    const size_t i = sums.size() - 1 - turn;
    const std::string& name = sums[i].first->matrices[0]->name;
    made[i] = concerning("tensor " + name, [&] {
      return std::make_shared<const Feedback>(
          sums[i].second.feedback(name == "token_embd.weight" ? kTiedEvenness : kEvenness));
    });
  });
  Feedbacks feedbacks;
  for (size_t i = 0; i < sums.size(); ++i) {
    for (const Tensor* matrix : sums[i].first->matrices) feedbacks[matrix->name] = made[i];
  }
  inputs_.erase(inputs_.begin(), next);
  return feedbacks;
}

}  // namespace tileq
