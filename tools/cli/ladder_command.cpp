#include <fmt/ranges.h>

#include "base/output_file.h"
#include "models/text/text.h"
#include "pipeline/file_names.h"
#include "tools/cli/commands.h"
#include "tools/cli/common.h"
#include "tools/report/comparison.h"
#include "tools/report/model_card.h"

namespace tileq::cli {
namespace {

// Empty if there is none.
std::string old_card(const std::filesystem::path& path) {
  std::string card = std::filesystem::exists(path) ? read_text(path) : "";
  if (!card.empty() && !has_card_marks(card))
    fail(path.string(), " is not a card that tileq wrote; move it, or name another folder");
  return card;
}

Table sizes_table(const LadderResult& result) {
  Table table({"File", "Bytes:", "Bits/weight:", "Runs in"});
  for (const QuantizeResult& rung : result.rungs) {
    table.add({last_part(rung.files[0]), std::to_string(rung.file_bytes),
               fmt::format("{:.3f}", rung.bits_per_weight),
               fmt::format("{}", fmt::join(rung.engines, ", "))});
  }
  return table;
}

}  // namespace

void ladder(const LadderOptions& arguments) {
  const Stopwatch watch;
  LadderOptions options = arguments;
  options.reports = {kCardName, kPlotName};
  const std::filesystem::path folder = options.output;
  if (old_card(folder / kCardName).empty() && std::filesystem::exists(folder / kPlotName))
    fail((folder / kPlotName).string(), " belongs to no card of tileq's; move it");
  Console console;
  const LadderResult result = make_ladder(options, console);
  if (const std::optional<Estimate>& estimate = result.rungs[0].estimate) {
    print(sizes_table(result).markdown());
    return log("making them {}", estimate_text(*estimate));
  }
  const CompareResult& comparison = result.comparison;
  print(comparison_table(comparison).markdown());
  // It is read again, since it may have been edited meanwhile.
  const std::string card = model_card(options, result, old_card(folder / kCardName));
  write_whole_file(folder / kCardName, card, comparison.inputs);
  write_whole_file(folder / kPlotName, comparison_plot(comparison, result.name), comparison.inputs);
  if (!card.starts_with(card_head(options, result)))
    log("note: the card keeps its own front matter and title; remove it to get new ones");
  log("wrote {} and its {} files in {:.1f} s", (folder / kCardName).string(), result.rungs.size(),
      watch.seconds());
}

}  // namespace tileq::cli
