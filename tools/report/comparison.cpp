#include "tools/report/comparison.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "pipeline/file_names.h"
#include "tools/report/plot.h"

namespace tileq {
namespace {

// Without its ending, and without the words that it starts with in common with the base's.
std::string short_name(std::string name, const std::string& base) {
  name = without_ending(name);
  const std::string model = base + '-';
  const size_t common = std::ranges::mismatch(name, model).in1 - name.begin();
  const size_t dash = name.substr(0, common).rfind('-');
  return dash == std::string::npos || dash + 1 == name.size() ? name : name.substr(dash + 1);
}

}  // namespace

Table comparison_table(const CompareResult& result) {
  std::vector<ComparedModel> models = result.models;
  std::ranges::sort(models.begin() + 1, models.end(), {}, [](const ComparedModel& model) {
    return std::tuple(-model.bytes, model.scores.kld, model.name);
  });
  Table table({"Model", "Size:", "Bits/weight:", "Perplexity:", "KL divergence:",
               "99th percentile:", "Same top token:", "Made by", "Runs in"});
  for (const ComparedModel& model : models) {
    const Summary& scores = model.scores;
    table.add({model.name, size_text(model.bytes), fmt::format("{:.3f}", model.bits_per_weight),
               fmt::format("{:.4f} ± {:.4f}", scores.perplexity, scores.perplexity_error),
               fmt::format("{:.6f} ± {:.6f}", scores.kld, scores.kld_error),
               fmt::format("{:.4f}", scores.kld_p99), fmt::format("{:.2f}%", 100 * scores.same_top),
               model.maker, fmt::format("{}", fmt::join(model.engines, ", "))});
  }
  return table;
}

std::string comparison_plot(const CompareResult& result, const std::string& name) {
  const std::string& base = result.models[0].name;
  std::vector quants(result.models.begin() + 1, result.models.end());
  // A model of floats hardly diverges, and would squeeze all the others into a corner.
  const auto is_floats = [](const ComparedModel& model) { return model.bits_per_weight >= 16; };
  if (!std::ranges::all_of(quants, is_floats)) std::erase_if(quants, is_floats);
  const bool is_large = std::ranges::max(quants, {}, &ComparedModel::bytes).bytes >= 1 << 30;
  std::vector<PlotPoint> points;
  for (const ComparedModel& model : quants) {
    points.push_back({short_name(model.name, name.empty() ? base : name), model.maker,
                      static_cast<double>(model.bytes) / (is_large ? 1 << 30 : 1 << 20),
                      model.scores.kld});
  }
  return scatter_plot(points,
                      {concat("Quants of ", name.empty() ? base : name, ", on ", result.text),
                       is_large ? "Size, GiB" : "Size, MiB", "KL divergence from " + base});
}

}  // namespace tileq
