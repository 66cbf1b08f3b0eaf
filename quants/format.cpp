#include "quants/format.h"

#include <string>

#include "base/error.h"
#include "base/letters.h"
#include "quants/format_list.h"
#include "quants/interleaved.h"

namespace tileq {

std::span<const Format> all_formats() { return kFormats; }

std::span<const Format> inner_formats() { return kInnerFormats; }

const Format* find_format(uint32_t gguf_id) {
  for (const std::span<const Format> list : {all_formats(), interleaved_formats()}) {
    for (const Format& format : list) {
      if (format.gguf_id == gguf_id) return &format;
    }
  }
  return find_grouped_format(gguf_id);
}

const Format* find_format(std::string_view name) {
  for (const std::span<const Format> list : {all_formats(), interleaved_formats()}) {
    for (const Format& format : list) {
      if (same_but_for_case(name, format.name)) return &format;
    }
  }
  return find_grouped_format(name);
}

const Format& format_named(std::string_view name) {
  if (const Format* format = find_format(name)) return *format;
  std::string known;
  for (const Format& format : kFormats) known += concat(known.empty() ? "" : ", ", format.name);
  for (const Format& format : interleaved_formats()) known += concat(", ", format.name);
  fail("unknown type '", name, "'; the types are ", known);
}

}  // namespace tileq
