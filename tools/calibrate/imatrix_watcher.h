#pragma once

#include "tools/calibrate/imatrix.h"
#include "tools/models/model_graph.h"

namespace tileq {

// Adds the inputs of the layers' matrices to `imatrix`, and with `output` those of the output
// matrix. It must outlive any program that is compiled from the graph.
inline Watcher imatrix_watcher(Imatrix& imatrix, bool output) {
  return [&imatrix, output](const Tensor& matrix, NodeId /*input*/) -> std::optional<op::Watch> {
    if (!output && !matrix.name.starts_with("blk.")) return {};
    Imatrix::Entry& entry =
        imatrix.entries[matrix.name] = {std::vector<double>(matrix.columns()), {0}};
    return op::Watch{[&entry](std::span<const float> rows) {
      for (size_t first = 0; first < rows.size(); first += entry.sums.size(), ++entry.counts[0]) {
        for (size_t j = 0; j < entry.sums.size(); ++j)
          entry.sums[j] += double{rows[first + j]} * rows[first + j];
      }
    }};
  };
}

}  // namespace tileq
