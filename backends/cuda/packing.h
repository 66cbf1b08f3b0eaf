// Turns rows, as a file has them, into the tiles of layout.h.
#pragma once

#include <vector>

#include "backends/cuda/layout.h"

namespace tileq::cuda {

struct PackedRow {
  float scale;  // If the format has one for each row.
  bool has_finite_terms;
};

// Into that row of whole row panels, which start out as zeros.
PackedRow pack_row(const Format& format, const uint8_t* source, int64_t columns, int64_t row,
                   uint8_t* tiles);

std::vector<uint32_t> pack_book(const Layout& layout, const Coding& coding);

}  // namespace tileq::cuda
