// Names, numbers and keeps the grouped formats.
#include <charconv>
#include <map>
#include <mutex>
#include <string>

#include "base/error.h"
#include "base/letters.h"
#include "quants/formats/grouped.h"

namespace tileq {
namespace {

constexpr std::array<std::string_view, 6> kAlphabetNames = {"GPTQ2", "GPTQ3", "GPTQ4",
                                                            "GPTQ8", "NF4",   "FP4"};

// What the producers choose unless told otherwise.
Grouping usual(Alphabet alphabet) {
  if (alphabet >= Alphabet::kNf4) return {alphabet, 64, Element::kFloat32};
  return {alphabet, 128, Element::kFloat16};
}

std::string name_of(const Grouping& grouping) {
  constexpr std::array<std::string_view, 4> kSuffixes = {"", "_F32", "_F16", "_BF16"};
  const bool is_usual = grouping.scale_type == usual(grouping.alphabet).scale_type;
  return concat(kAlphabetNames.at(static_cast<size_t>(grouping.alphabet)),
                grouping.group_weights == kWholeRow ? "_ROW" : concat("_G", grouping.group_weights),
                grouping.has_zeros ? "_Z" : "",
                kSuffixes.at(is_usual ? 0 : static_cast<size_t>(grouping.scale_type)));
}

Grouping grouping_of(uint32_t id) {
  return {static_cast<Alphabet>(id >> 24 & 7), static_cast<int>(id & 0xFFFFFF) + 1,
          formats::kScaleTypes.at(id >> 28 & 3), (id >> 27 & 1) != 0};
}

bool is_valid(const Grouping& grouping) {
  return grouping.group_weights >= 1 && grouping.group_weights <= kWholeRow &&
         (grouping.alphabet < Alphabet::kNf4 || !grouping.has_zeros);
}

}  // namespace

const Format& grouped_format(const Grouping& grouping) {
  if (!is_valid(grouping)) fail("there is no type ", name_of(grouping));
  static std::mutex mutex;
  static std::map<uint32_t, std::pair<std::string, Format>> made;
  const std::lock_guard lock(mutex);
  auto& [name, format] = made[formats::grouped_id(grouping)];
  if (name.empty()) {
    name = name_of(grouping);
    format = formats::describe(grouping);
    format.name = name;
  }
  return format;
}

const Format* find_grouped_format(uint32_t gguf_id) {
  if (gguf_id >> 30 != 1 || (gguf_id >> 28 & 3) >= formats::kScaleTypes.size() ||
      (gguf_id >> 24 & 7) >= kAlphabetNames.size() || !is_valid(grouping_of(gguf_id))) {
    return nullptr;
  }
  return &grouped_format(grouping_of(gguf_id));
}

const Format* find_grouped_format(std::string_view name) {
  const std::string lower = to_lower(name);
  const std::string stem = lower.substr(0, lower.find('_'));
  const auto* known = std::ranges::find(kAlphabetNames, stem, to_lower);
  if (known == kAlphabetNames.end()) return nullptr;
  Grouping grouping = usual(static_cast<Alphabet>(known - kAlphabetNames.begin()));
  if (stem == lower) return &grouped_format(grouping);

  grouping.group_weights = kWholeRow;
  if (lower.compare(stem.size(), 2, "_g") == 0) {
    std::from_chars(lower.data() + stem.size() + 2, lower.data() + lower.size(),
                    grouping.group_weights);
  }
  grouping.has_zeros = lower.find("_z") != std::string::npos;
  for (const Element type : formats::kScaleTypes) {
    grouping.scale_type = type;
    if (is_valid(grouping) && to_lower(name_of(grouping)) == lower)
      return &grouped_format(grouping);
  }
  return nullptr;
}

Grouping grouping_of(const Format& format) { return grouping_of(format.gguf_id); }

Alphabet uniform_alphabet(int64_t bits) {
  const auto* found = std::ranges::find(formats::kAlphabetBits, bits);
  if (found == formats::kAlphabetBits.end()) {
    fail("its codes have ", bits, " bits, but tileq reads 2, 3, 4 and 8");
  }
  return static_cast<Alphabet>(found - formats::kAlphabetBits.begin());
}

}  // namespace tileq
