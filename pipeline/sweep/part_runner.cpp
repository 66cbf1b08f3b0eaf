#include "pipeline/sweep/part_runner.h"

#include "base/cancel.h"
#include "pipeline/os/os.h"

namespace tileq {
namespace {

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

// For each pair, from rows of routes.
std::vector<int64_t> experts_in(const std::vector<float>& routes, size_t used) {
  std::vector<int64_t> experts(routes.size() / 2);
  for (size_t pair = 0; pair < experts.size(); ++pair)
    experts[pair] = static_cast<int64_t>(routes[pair + pair / used * used]);
  return experts;
}

}  // namespace

Limits limits_of(const GraphPart& part, const Limits& text) {
  Limits limits = text;
  if (part.takes_outputs) limits.batch = text.outputs;
  if (part.kind != GraphPart::Kind::kExperts) return limits;
  const int64_t pairs = limits.batch * std::min(part.groups.used, part.experts());
  return {pairs, pairs, pairs};
}

PartRunner::PartRunner(const GraphPart& part, Graph graph, const TextBatches& text,
                       const Backend& backend)
    : part_(part), text_(text) {
  for (const Node& node : graph.nodes()) {
    const auto* embed = std::get_if<op::Embed>(&node.op);
    if (embed == nullptr || embed->by_position) continue;
    const std::set<int32_t> ids(text.tokens().begin(), text.tokens().end());
    distinct_.assign(ids.begin(), ids.end());
    graph.replace(*embed->table, *graph.hold(looked_up_rows(*embed->table, distinct_)));
  }
  os::trim_heap();  // What the part before left behind would count against a cap.
  program_ = backend.compile(graph, limits_of(part, text.limits()));
}

PartRunner::Inputs PartRunner::pair_inputs(int64_t batch, const TextRows& rows) const {
  const std::vector<int64_t> experts =
      experts_in(rows.get(part_.groups.route, batch), part_.groups.used);
  std::vector<size_t> pairs;
  std::vector<float> indices;
  for (size_t pair = 0; pair < experts.size(); ++pair) {
    const int64_t index = experts[pair] - part_.first_expert;
    if (index < 0 || index >= part_.experts()) continue;
    pairs.push_back(pair);
    indices.push_back(static_cast<float>(index));
  }
  Inputs inputs;
  for (const GraphPart::Value& value : part_.takes) {
    if (pairs.empty()) break;
    const std::vector<float> all = rows.get(value.id, batch);
    const size_t sharing = experts.size() * value.width / all.size();
    std::vector<float>& own = inputs.emplace_back();
    own.reserve(pairs.size() * value.width);
    for (const size_t pair : pairs) {
      const float* row = &all[pair / sharing * value.width];
      own.insert(own.end(), row, row + value.width);
    }
  }
  inputs.push_back(std::move(indices));
  inputs.emplace_back(pairs.size(), 1.0F);
  return inputs;
}

std::vector<float> PartRunner::experts_results(int64_t batch, const TextRows& rows,
                                               int64_t width) const {
  const ExpertGroups& groups = part_.groups;
  const std::vector<int64_t> experts = experts_in(rows.get(groups.route, batch), groups.used);
  std::vector<float> all(experts.size() * width);
  for (int64_t first = 0; first < groups.experts && !all.empty(); first += groups.size) {
    const std::vector<float> own = rows.get(groups.results, batch, first);
    auto next = own.begin();
    for (size_t pair = 0; pair < experts.size(); ++pair) {
      if (experts[pair] / groups.size != first / groups.size) continue;
      if (own.end() - next < width) throw SystemError("the saved rows are not those of this job");
      std::copy_n(next, width, &all[pair * width]);
      next += width;
    }
  }
  return all;
}

std::span<const float> PartRunner::result(int64_t batch, const TextRows& rows) {
  check_cancelled();
  Batch input = text_[batch];
  if (part_.takes_outputs) input = {.count = input.outputs, .outputs = input.outputs};
  Inputs inputs;
  if (part_.kind == GraphPart::Kind::kExperts) {
    inputs = pair_inputs(batch, rows);
    input = {.count = std::ssize(inputs.back())};
  } else {
    for (const GraphPart::Value& value : part_.takes) {
      inputs.push_back(value.id == part_.groups.results
                           ? experts_results(batch, rows, value.width / part_.groups.used)
                           : rows.get(value.id, batch));
    }
  }
  if (input.count == 0) return {};
  std::vector<int32_t> places;
  for (const int32_t id : distinct_.empty() ? std::span<const int32_t>() : input.tokens)
    places.push_back(
        static_cast<int32_t>(std::ranges::lower_bound(distinct_, id) - distinct_.begin()));
  const std::vector<std::span<const float>> spans(inputs.begin(), inputs.end());
  input.tokens = places;
  input.inputs = spans;
  return program_->run(input);
}

void PartRunner::advance(int64_t batch, TextRows& rows) {
  const std::span<const float> all = result(batch, rows);
  if (part_.yields.size() == 1) return rows.put(part_.yields[0].id, batch, all, part_.first_expert);
  const int64_t width = program_->outline().nodes.back().width;
  int64_t first = 0;
  for (const GraphPart::Value& value : part_.yields) {
    std::vector<float> own;
    own.reserve(all.size() / width * value.width);
    for (int64_t at = first; at < std::ssize(all); at += width)
      own.insert(own.end(), &all[at], &all[at] + value.width);
    rows.put(value.id, batch, own);
    first += value.width;
  }
}

}  // namespace tileq
