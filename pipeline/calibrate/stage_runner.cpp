#include "pipeline/calibrate/stage_runner.h"

#include <algorithm>

#include "base/cancel.h"
#include "base/error.h"

namespace tileq {
namespace {

bool ignores_position(const Op& op) {
  if (const auto* embed = std::get_if<op::Embed>(&op)) return !embed->by_position;
  return std::holds_alternative<op::Norm>(op) || std::holds_alternative<op::Matmul>(op) ||
         std::holds_alternative<op::Map>(op) || std::holds_alternative<op::Columns>(op) ||
         std::holds_alternative<op::Concat>(op) || std::holds_alternative<op::Gather>(op) ||
         std::holds_alternative<op::Watch>(op);
}

// `ids` are in order.
Tensor looked_up_rows(const Tensor& table, const std::vector<int32_t>& ids) {
  for (const int32_t id : {ids.front(), ids.back()}) {
    if (id < 0 || id >= table.rows())
      fail("token ", id, " is outside the vocabulary of ", table.rows());
  }
  const auto read = [&table, &ids](int64_t first, int64_t count, uint8_t* out) {
    for (const int32_t id : std::span(ids).subspan(first, count)) {
      table.read_rows(id, 1, out);
      table.check_finite(std::span(out, table.row_bytes()), id);
      out += table.row_bytes();
    }
  };
  return {table.name, table.format, {table.columns(), std::ssize(ids)}, read};
}

}  // namespace

StageRunner::StageRunner(const GraphStage& stage, const Calibration& calibration)
    : calibration_(calibration),
      takes_(stage.takes),
      yields_(stage.yields),
      lasting_(stage.lasting),
      residual_width_(stage.nodes().back().width),
      yields_by_id_(std::ranges::all_of(stage.nodes(), ignores_position, &Node::op)),
      distinct_(calibration.text.tokens) {
  for (const GraphStage::Carried& each : yields_) residual_width_ -= each.width;
  std::ranges::sort(distinct_);
  distinct_.erase(std::unique(distinct_.begin(), distinct_.end()), distinct_.end());
  numbers_.reserve(calibration.text.tokens.size());
  for (const int32_t id : calibration.text.tokens)
    numbers_.push_back(
        static_cast<int32_t>(std::ranges::lower_bound(distinct_, id) - distinct_.begin()));

  GraphStage narrowed = stage;
  for (const Node& node : stage.nodes()) {
    const auto* embed = std::get_if<op::Embed>(&node.op);
    if (embed != nullptr && !embed->by_position)
      narrowed.replace(*embed->table, *narrowed.hold(looked_up_rows(*embed->table, distinct_)));
  }
  const int64_t context = calibration.text.context;
  program_ = calibration.backend.compile(narrowed, {context, context, context});
}

int64_t StageRunner::row_of(const TextRows::Carried& carried, int64_t token) const {
  return carried.by_id ? numbers_[token] : token;
}

void StageRunner::append_input(const TextRows& rows, int64_t token,
                               std::vector<float>& input) const {
  const auto append = [&](const std::vector<float>& values, int64_t row, int64_t width) {
    input.insert(input.end(), values.begin() + row * width, values.begin() + (row + 1) * width);
  };
  append(rows.residual, token, residual_width_);
  for (const GraphStage::Carried& each : takes_) {
    const TextRows::Carried& carried = *rows.carried.at(each.id);
    append(carried.values, row_of(carried, token), each.width);
  }
}

void StageRunner::advance(TextRows& rows, const std::function<void()>& after_chunk) {
  const int64_t context = calibration_.text.context;
  const bool is_first = rows.residual.empty();
  rows.residual.resize(numbers_.size() * residual_width_);
  std::vector<TextRows::Carried> made;
  made.reserve(yields_.size());
  const size_t count = yields_by_id_ ? distinct_.size() : numbers_.size();
  for (const GraphStage::Carried& each : yields_)
    made.push_back({std::vector<float>(count * each.width), yields_by_id_});

  std::vector<float> input;
  for (int64_t first = 0; first < calibration_.text.count() * context; first += context) {
    check_cancelled();
    input.clear();
    for (int64_t i = 0; i < context && !is_first; ++i) append_input(rows, first + i, input);
    const float* result = program_
                              ->run({.count = context,
                                     .outputs = context,
                                     .tokens = std::span(numbers_).subspan(first, context),
                                     .rows = input})
                              .data();
    const auto keep = [&](std::vector<float>& values, int64_t row, int64_t width) {
      std::copy_n(result, width, &values[row * width]);
      result += width;
    };
    for (int64_t token = first; token < first + context; ++token) {
      keep(rows.residual, token, residual_width_);
      for (size_t i = 0; i < made.size(); ++i)
        keep(made[i].values, row_of(made[i], token), yields_[i].width);
    }
    if (after_chunk) after_chunk();
  }

  for (size_t i = 0; i < made.size(); ++i)
    rows.carried[yields_[i].id] = std::make_shared<const TextRows::Carried>(std::move(made[i]));
  std::erase_if(rows.carried,
                [&](const auto& entry) { return std::ranges::count(lasting_, entry.first) == 0; });
}

}  // namespace tileq
