// Error feedback without calibration. An imatrix tells nothing of how inputs are correlated, but
// the weights do: the residual is a sum of the columns of earlier output matrices, and the imatrix
// gives the strength of each column. So for a matrix that reads the residual, the correlations are
// taken from the strongest of those columns, and the variances from the imatrix.
#pragma once

#include <map>
#include <set>

#include "ggml/model_data.h"
#include "quants/feedback.h"

namespace tileq {

class ImpliedCovariance {
 public:
  using Importances = std::map<std::string, std::vector<float>>;
  using OnFeedback =
      std::function<void(const std::string& matrix, std::shared_ptr<const Feedback> feedback)>;

  static constexpr int kMostAtOnce = 8;

  // It serves attention's matrices from an effort of 1, and the feed-forward ones from 2. It serves
  // none if tileq does not know the architecture. The model must outlive it.
  ImpliedCovariance(const ModelData& model, const Importances& importances, int effort);

  bool serves(const std::string& matrix) const { return served_.contains(matrix); }
  // While it factors so many covariances at once.
  int64_t bytes(int at_once) const { return (2 + 8 * at_once) * width_ * width_; }
  // Of the importances that it uses.
  uint64_t hash() const;

  // Calls back on this thread, for each of `wanted` that it serves. The bits depend neither on the
  // others that are wanted, nor on the threads or the instruction set.
  void run(const std::set<std::string>& wanted, int threads, const OnFeedback& on_feedback,
           int most_at_once = kMostAtOnce) const;

 private:
  // A matrix whose product is added to the residual, or a norm of it and the matrices after that.
  struct Step {
    const Tensor* writer = nullptr;
    const Tensor* gain = nullptr;
    std::vector<std::string> readers{};
    std::vector<float> importance{};
  };

  int64_t width_ = 0;
  std::vector<Step> steps_;
  std::set<std::string> served_;
};

}  // namespace tileq
