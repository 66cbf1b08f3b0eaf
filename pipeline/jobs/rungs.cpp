#include "pipeline/jobs/rungs.h"

#include <fmt/format.h>

#include <charconv>

#include "base/letters.h"
#include "base/placeholder.h"
#include "models/text/text.h"
#include "pipeline/file_names.h"
#include "pipeline/quantize/pasted.h"

namespace tileq {
namespace {

constexpr double kMostBits = 32;

// A budget chooses among the types of the engines that have this one.
std::string usual_type(const QuantizeOptions& shared) {
  return !shared.type.empty() ? shared.type : shared.engine == "llama.cpp" ? "Q4_K_M" : "IQ4_K";
}

// False unless the word is a number, with or without a unit, and perhaps then ":TYPE".
bool read_budget(Rung& rung) {
  const size_t colon = rung.word.find(':');
  const std::string word = rung.word.substr(0, colon);
  double number = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  const std::string unit = to_lower(word.substr(end - word.data()));
  const auto suffixes = size_suffixes();
  const bool is_size = suffixes.contains(unit);
  if (error != std::errc() || !(unit.empty() || unit == "bpw" || is_size)) return false;
  if (is_size) {
    rung.name = word;
    rung.options.target_bytes = static_cast<double>(number * suffixes.at(unit));
    if (!(rung.options.target_bytes >= 1 && rung.options.target_bytes <= 1e16))
      fail("a size must be from 1 to 1e16 bytes");
  } else {
    if (!(number >= 1 && number <= kMostBits))
      fail("bits per weight go from 1 to ", kMostBits, ", and a size needs a unit, as in 4.5GB");
    rung.options.target_bits = number;
    rung.name = fmt::format("{}bpw", number);
  }
  if (colon == std::string::npos) return true;
  rung.options.type = rung.word.substr(colon + 1);
  rung.name += concat('-', preset_named(rung.options.type).name);
  return true;
}

}  // namespace

Rung read_rung(const std::string& word, const QuantizeOptions& shared) {
  Rung rung{word, word, shared};
  rung.options.type = usual_type(shared);
  // A plain number is bits, and not llama.cpp's number for a type.
  if (as_usage([&] { return concerning("the rung " + word, [&] { return read_budget(rung); }); }))
    return rung;
  if (const auto preset = find_preset(word)) {
    rung.name = rung.options.type = preset->name.empty() ? "COPY" : preset->name;
    return rung;
  }
  if (!std::filesystem::is_regular_file(word)) {
    throw UsageError(concat("the rung '", word,
                            "' is no type, recipe file, size such as 4.5GB, or bits such as 3bpw"));
  }
  rung.word = last_part(word);
  rung.name = std::filesystem::path(word).stem();
  rung.options.rule_files.push_back(word);
  const std::string text = read_text(word);
  const std::string preset = concerning(word, [&] {
    refuse_placeholder(text);
    return read_pasted(text).preset;
  });
  if (shared.type.empty() && !preset.empty()) rung.options.type = preset;
  return rung;
}

}  // namespace tileq
