#pragma once

#include "quants/format.h"

namespace tileq {

// The format itself if such rows are whole blocks of it, or else the first of its fallbacks that
// fits. A foreign one has none, and stays.
inline const Format& fitting_format(const Format& wanted, int64_t columns) {
  const Format* format = &wanted;
  while (!format->fits(columns) && !format->is_foreign) format = &format_named(format->fallback);
  return *format;
}

}  // namespace tileq
