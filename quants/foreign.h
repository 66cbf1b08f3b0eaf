// The types that other programs write and tileq cannot decode. Their sizes are enough to list,
// checksum and copy a tensor.
#pragma once

#include "quants/format.h"

namespace tileq {

// Null if there is none.
const Format* find_foreign_format(uint32_t gguf_id);
const Format* find_foreign_format(std::string_view name);
// Ours or foreign.
const Format* find_any_format(uint32_t gguf_id);

// Integers or doubles, which hold things other than weights.
constexpr bool holds_plain_numbers(const Format& format) {
  return format.is_foreign && format.block_weights == 1;
}

}  // namespace tileq
