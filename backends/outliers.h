// When activations cannot share an int8 scale. Every backend asks this of each block that it
// rounds.
//
// Their sizes alone do not tell. A large activation that meets large weights outweighs the error
// that it causes in its neighbours. One that meets small weights, as outlier channels often do,
// does not.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tileq {

struct Tensor;

// What rounding may cost of a block's product. Gaussian operands lose 1%, and this leaves room
// below 3% for chance in the energies.
inline constexpr float kMaxRoundingError = 0.023F;
// The largest size in a block over the mean size, beyond which a typical value is under three steps
// of the scale. That matters even beside a large product, which a softmax or a later sum may
// cancel. A Gaussian block's is 4.
inline constexpr float kMaxCrest = 35;

// Sums over a block of activations x, whose columns have the energies e.
struct BlockPowers {
  float signal = 0;   // Of e x^2.
  float steps = 0;    // Of e scale^2, for the scale that x is rounded to.
  float squares = 0;  // Of x^2.

  // Whether rounding is expected to cost too much of the block's product. `weight_step` is what
  // the kernel rounds weights to, as a fraction of the largest, or 0 if it keeps them exact.
  constexpr bool is_too_coarse(float weight_step) const {
    // Rounding to a step adds a twelfth of its square.
    return steps + weight_step * weight_step * squares >
           12 * kMaxRoundingError * kMaxRoundingError * signal;
  }
  // The whole rule, for a block with that crest.
  constexpr bool has_outliers(float crest, float weight_step) const {
    return crest > kMaxCrest || is_too_coarse(weight_step);
  }
};

// A column's energy is the mean square of its weights, each as a fraction of the largest that its
// span of the row can hold. It is estimated from a sample of the rows.
class ColumnEnergies {
 public:
  ColumnEnergies() = default;
  // Empty for a matrix of floats.
  ColumnEnergies(const Tensor& matrix, int threads);

  // Matrices that share their rounded activations need the least of their energies. Both must be of
  // the same size, unless one is empty.
  void lower_to(const ColumnEnergies& other);

  // A row's length for each matrix of a stack.
  std::span<const float> values() const { return values_; }

 private:
  std::vector<float> values_;
};

}  // namespace tileq
