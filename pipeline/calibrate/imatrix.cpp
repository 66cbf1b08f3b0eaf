#include "pipeline/calibrate/imatrix.h"

#include "models/text/text.h"

namespace tileq {
namespace {

// The peers leave out one of each pair, when they compute both at once.
constexpr std::pair<std::string_view, std::string_view> kSameInputs[] = {
    {"ffn_gate.", "ffn_up."},
    {"ffn_gate_exps.", "ffn_up_exps."},
    {"ffn_gate_shexp.", "ffn_up_shexp."},
    {"ffn_gate_exps.", "ffn_gate_up_exps."},
    {"ffn_up_exps.", "ffn_gate_up_exps."}};

}  // namespace

std::vector<float> Imatrix::Entry::means() const {
  std::vector<float> result(sums.size());
  const size_t part = sums.size() / counts.size();
  for (size_t j = 0; j < sums.size(); ++j) {
    result[j] = counts[j / part] > 0 ? static_cast<float>(sums[j] / counts[j / part]) : 1;
  }
  return result;
}

void Imatrix::merge(const Imatrix& other) {
  if (entries.empty()) chunk_size = other.chunk_size;
  chunks = std::min<int64_t>(chunks + other.chunks, INT32_MAX);  // As much as a file holds.
  counts_experts &= other.counts_experts;
  datasets.insert(datasets.end(), other.datasets.begin(), other.datasets.end());
  for (const auto& [name, theirs] : other.entries) {
    const auto [place, is_new] = entries.emplace(name, theirs);
    if (is_new) continue;
    Entry& ours = place->second;
    // The legacy form has one count for all experts.
    if (ours.counts.size() == 1 && ours.sums.size() == theirs.sums.size())
      ours.counts.resize(theirs.counts.size(), double{ours.counts[0]});
    if (ours.sums.size() != theirs.sums.size() ||
        (theirs.counts.size() != 1 && theirs.counts.size() != ours.counts.size())) {
      fail("the entry ", name, " has ", theirs.sums.size(), " values in ", theirs.counts.size(),
           " parts, but had ", ours.sums.size(), " in ", ours.counts.size());
    }
    for (size_t j = 0; j < ours.sums.size(); ++j) ours.sums[j] += theirs.sums[j];
    for (size_t i = 0; i < ours.counts.size(); ++i)
      ours.counts[i] += theirs.counts[i % theirs.counts.size()];
  }
}

std::vector<float> Imatrix::importance(const Tensor& tensor) const {
  auto found = entries.find(tensor.name);
  for (const auto& [one, other] : kSameInputs) {
    if (found == entries.end()) found = entries.find(replace_all(tensor.name, one, other));
    if (found == entries.end()) found = entries.find(replace_all(tensor.name, other, one));
  }
  if (found == entries.end()) return {};
  const int64_t needed = tensor.columns() * tensor.matrices();
  if (std::ssize(found->second.sums) != needed) {
    fail("the entry ", found->first, " has ", found->second.sums.size(), " values, but tensor ",
         tensor.name, " is ", shape_text(tensor.shape), " and needs ", needed,
         ". Is it for another model?");
  }
  return found->second.means();
}

Coverage Imatrix::coverage() const {
  Coverage result;
  for (const auto& [name, entry] : entries) {
    if (entry.counts.size() < 2) continue;
    for (const double count : entry.counts)
      result[name].push_back(counts_experts ? count : std::min(count, 1.0));
  }
  return result;
}

}  // namespace tileq
