#include "pipeline/calibrate/imatrix.h"

#include <algorithm>
#include <array>

#include "models/text/text.h"

namespace tileq {
namespace {

// The peers leave out one of each pair, when they compute both at once.
constexpr std::pair<std::string_view, std::string_view> kSameInputs[] = {
    {"ffn_gate.", "ffn_up."},
    {"ffn_gate_exps.", "ffn_up_exps."},
    {"ffn_gate_shexp.", "ffn_up_shexp."},
    {"ffn_gate_exps.", "ffn_gate_up_exps."},
    {"ffn_up_exps.", "ffn_gate_up_exps."},
    {"attn_kv_b.", "attn_v_b."}};

// Latent attention's matrices are a stack of heads in some files, and one matrix in others.
bool may_be_stacked(const std::string& name) {
  return std::ranges::any_of(
      std::array{".attn_k_b.", ".attn_v_b.", ".attn_kv_b."},
      [&](const char* part) { return name.find(part) != std::string::npos; });
}

// The mean of the heads' means, for each of `matrices`.
std::vector<float> pooled(const std::vector<float>& means, size_t columns, size_t matrices) {
  const size_t heads = means.size() / columns;
  std::vector<float> result(columns * matrices);
  for (size_t j = 0; j < means.size(); ++j)
    result[j % columns] += means[j] / static_cast<float>(heads);
  for (size_t j = columns; j < result.size(); ++j) result[j] = result[j - columns];
  return result;
}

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
  // ik_llama.cpp names a view of a matrix so.
  if (found == entries.end()) found = entries.find(tensor.name + " (reshaped)");
  for (const auto& [one, other] : kSameInputs) {
    if (found == entries.end()) found = entries.find(replace_all(tensor.name, one, other));
    if (found == entries.end()) found = entries.find(replace_all(tensor.name, other, one));
  }
  if (found == entries.end()) return {};
  const int64_t needed = tensor.columns() * tensor.matrices();
  const int64_t size = std::ssize(found->second.sums);
  if (size != needed && may_be_stacked(tensor.name) && size % tensor.columns() == 0 &&
      (size == tensor.columns() || tensor.matrices() == 1)) {
    return pooled(found->second.means(), tensor.columns(), tensor.matrices());
  }
  if (size != needed) {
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
