#pragma once

#include "models/model_graph.h"
#include "pipeline/calibrate/imatrix.h"

namespace tileq {

// Adds the inputs of the layers' matrices to `imatrix`, and with `output` those of the output
// matrix. It must outlive any program that is compiled from the graph.
inline Watcher imatrix_watcher(Imatrix& imatrix, bool output) {
  return [&imatrix, output](const Tensor& matrix,
                            MatrixInput /*input*/) -> std::optional<op::Watch> {
    if (!output && !matrix.name.starts_with("blk.")) return {};
    Imatrix::Entry& entry =
        imatrix.entries[matrix.name] = {std::vector<double>(matrix.columns() * matrix.matrices()),
                                        std::vector<double>(matrix.matrices())};
    const auto see = [&entry](int64_t expert, std::span<const float> row) {
      double* sums = &entry.sums[expert * row.size()];
      for (size_t j = 0; j < row.size(); ++j) sums[j] += double{row[j]} * row[j];
      ++entry.counts[expert];
    };
    return op::Watch{see, matrix.columns()};
  };
}

}  // namespace tileq
