#include "quants/format.h"

#include <cctype>
#include <string>

#include "base/error.h"
#include "quants/format_list.h"

namespace tileq {

std::span<const Format> all_formats() { return kFormats; }

const Format* find_format(uint32_t gguf_id) {
  for (const Format& format : kFormats) {
    if (format.gguf_id == gguf_id) return &format;
  }
  return find_grouped_format(gguf_id);
}

const Format* find_format(std::string_view name) {
  const auto same = [](unsigned char given, char known) { return std::toupper(given) == known; };
  for (const Format& format : kFormats) {
    if (std::equal(name.begin(), name.end(), format.name.begin(), format.name.end(), same)) {
      return &format;
    }
  }
  return find_grouped_format(name);
}

const Format& format_named(std::string_view name) {
  if (const Format* format = find_format(name)) return *format;
  std::string known;
  for (const Format& format : kFormats) known += concat(known.empty() ? "" : ", ", format.name);
  fail("unknown type '", name, "'; the types are ", known);
}

}  // namespace tileq
