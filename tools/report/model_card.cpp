#include "tools/report/model_card.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "models/text/text.h"
#include "pipeline/file_names.h"
#include "pipeline/quantize/shell_words.h"
#include "tools/report/comparison.h"

namespace tileq {
namespace {

// They start a line, which no text from elsewhere can.
constexpr std::string_view kFirstMark = "\n<!-- tileq ladder rewrites all from here... -->";
constexpr std::string_view kLastMark = "\n<!-- ...to here. -->";

// Those of a key that holds one text or several.
std::vector<std::string> texts_in(const Metadata& keys, const std::string& key) {
  constexpr int64_t kMost = 256;
  const Value* value = keys.find(key);
  if (value == nullptr) return {};
  std::vector<std::string> texts;
  for (const Value& each :
       value->type() == ValueType::kArray ? value->elements(kMost) : std::vector{*value}) {
    if (each.type() == ValueType::kString) texts.push_back(printable(each.as_text()));
  }
  return texts;
}

// YAML reads JSON's strings and lists.
std::string front_matter(const LadderOptions& options, const LadderResult& result) {
  std::string yaml;
  const auto add = [&](std::string_view field, const nlohmann::json& value) {
    yaml += concat(field, ": ", value.dump(), '\n');
  };
  if (!result.repository.empty()) {
    add("base_model", printable(result.repository));
    add("base_model_relation", "quantized");
  }
  for (const auto& [field, key] : {std::pair{"license", "general.license"},
                                   {"license_name", "general.license.name"},
                                   {"license_link", "general.license.link"}}) {
    if (const auto texts = texts_in(result.keys, key); !texts.empty()) add(field, texts[0]);
  }
  if (const auto all = texts_in(result.keys, "general.languages"); !all.empty())
    add("language", all);
  add("pipeline_tag", "text-generation");
  add("library_name", "gguf");
  std::vector<std::string> tags = {"gguf", "tileq"};
  if (!options.imatrix.empty() && !options.hide_imatrix && result.calibration_tokens == 0)
    tags.emplace_back("imatrix");
  add("tags", tags);
  return concat("---\n", yaml, "---\n\n");
}

// Indented, which no text can break out of.
std::string code_block(const std::string& line) { return concat("    ", printable(line), "\n\n"); }

std::string method(const LadderOptions& options, const LadderResult& result) {
  const CompareResult& comparison = result.comparison;
  std::string text = fmt::format(
      "Each file was measured against {} on {} chunks of {} tokens of {}. The second half of each "
      "chunk is scored, which makes {} tokens. Activations were not rounded, so an engine that "
      "rounds them adds a little divergence.\n\n",
      markdown_text(comparison.models[0].name), comparison.chunks, comparison.context,
      markdown_text(comparison.text), comparison.models[0].scores.scored_tokens);
  if (result.calibration_tokens > 0) {
    text += fmt::format(
        "The weights were rounded with error feedback, calibrated on {} tokens of {}.\n\n",
        result.calibration_tokens, markdown_text(last_part(options.calibration.file)));
  } else if (!options.imatrix.empty() && !options.hide_imatrix) {
    text += fmt::format("The weights were rounded with the importance matrix {}.\n\n",
                        markdown_text(last_part(options.imatrix)));
  }
  return text + "This command made the files and this page:\n\n" + code_block(result.command);
}

std::string recipes(const LadderResult& result) {
  std::string text = "These words of `tileq quantize` choose each file's types.\n\n";
  for (const QuantizeResult& rung : result.rungs) {
    text +=
        concat("### ", markdown_text(last_part(rung.files[0])), "\n\n", code_block(rung.recipe));
    if (rung.rules.empty()) continue;
    text += concat("<details><summary>The types that the budget chose</summary>\n\n",
                   code_block(as_shell_words({"--custom-q", rung.rules})), "</details>\n\n");
  }
  return text;
}

std::string own_part(const LadderOptions& options, const LadderResult& result) {
  return fmt::format(
      "{}\n\n## Files\n\n"
      "KL divergence says how far a file's predictions are from those of the unquantized model, "
      "so lower is better. After ± is the standard error. Take the largest file that fits your "
      "memory and runs in your engine.\n\n"
      "{}\n![KL divergence against size]({})\n\n## Method\n\n{}## Recipes\n\n{}{}",
      kFirstMark, comparison_table(result.comparison).markdown(markdown_text), kPlotName,
      method(options, result), recipes(result), kLastMark);
}

}  // namespace

bool has_card_marks(std::string_view card) {
  return card.find(kLastMark, card.find(kFirstMark)) != std::string_view::npos;
}

std::string card_head(const LadderOptions& options, const LadderResult& result) {
  return concat(front_matter(options, result), "# ", markdown_text(result.name), " in GGUF\n");
}

std::string model_card(const LadderOptions& options, const LadderResult& result,
                       std::string_view old) {
  const std::string own = own_part(options, result);
  if (old.empty()) return concat(card_head(options, result), own, '\n');
  const size_t first = old.find(kFirstMark);
  return concat(old.substr(0, first), own,
                old.substr(old.find(kLastMark, first) + kLastMark.size()));
}

}  // namespace tileq
