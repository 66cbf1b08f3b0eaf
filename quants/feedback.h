// Error feedback: each weight is rounded so as to make up for the errors of those rounded before it
// (the GPTQ method: Frantar et al., 2022).
//
// An error e in a row costs e' H e, where H is the covariance of the matrix's inputs. With the
// columns in the order of rounding, H = U D U' for a unit upper triangle U, and so that cost is
//
//   sum over j of D[j] * (e[j] + sum over k < j of e[k] U[k][j])^2
#pragma once

#include <cstdint>
#include <vector>

namespace tileq {

struct Feedback {
  static constexpr int kPanelColumns = 16;

  // The column that is rounded j-th. Aligned groups of 16 and of 32 columns stay together.
  std::vector<int32_t> order;
  std::vector<float> costs;   // D, which is positive.
  std::vector<float> factor;  // U, in panels that each reach down to the diagonal.

  static constexpr int64_t factor_at(int64_t k, int64_t j) {
    const int64_t panel = j / kPanelColumns;
    return (panel * (panel + 1) / 2 * kPanelColumns + k) * kPanelColumns + j % kPanelColumns;
  }

  // D, by column.
  std::vector<float> importance() const {
    std::vector<float> result(order.size());
    for (size_t j = 0; j < order.size(); ++j) result[order[j]] = costs[j];
    return result;
  }
};

}  // namespace tileq
