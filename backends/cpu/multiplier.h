// One or two matrices of one shape and format, and what becomes of their products. It has no
// threads or memory of its own to work with, and never waits. Each sum is one thread's work from
// start to end, so no result depends on who computed it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backends/cpu/backend.h"
#include "backends/cpu/block_product.h"
#include "backends/cpu/matrix.h"
#include "backends/cpu/work_queue.h"

namespace tileq::cpu {

struct Factor {
  std::shared_ptr<const Matrix> matrix;
  std::vector<float> bias{};
};

// The tokens that meet one matrix.
struct Operands {
  Plan plan;
  int64_t tokens;
  const float* x;              // What a float plan reads.
  ActivationBuffer quantized;  // What the others do.
  float* out;
  const float* addend = nullptr;    // For a finish that adds.
  int64_t expert = 0;               // Which of a stack.
  const int32_t* places = nullptr;  // Unless null, the row of `out` for each token.
};

struct WorkItem {
  int64_t first_block;
  int64_t blocks;  // Of each factor.
  int64_t first_token;
  int64_t tokens;
};

// One thread's own memory.
struct ItemScratch {
  BlockScratch& blocks;
  uint8_t* room;  // Of Multiplier::room_bytes, aligned to 64.
};

class Multiplier {
 public:
  // `energies` must be no higher than any factor's. For `finish`, see Fusions.
  Multiplier(std::vector<Factor> factors, std::shared_ptr<const ColumnEnergies> energies,
             std::optional<op::Map> finish, const Options& options, bool sensitive = false);

  int64_t rows() const { return first().rows(); }
  int64_t columns() const { return first().columns(); }
  int64_t blocks() const { return first().blocks(); }
  // Of quantized activations, for each token.
  int64_t spans() const { return first().format().is_coded() ? spans_ : 0; }
  int64_t room_bytes() const { return kMaxItemBlocks * block_room_; }
  Plan plan(int64_t tokens) const;

  // Quantizes `row`, or up to `spans` of its spans from `first_span`, as one of the tokens.
  void quantize(const Operands& operands, int64_t token, const float* row, int64_t first_span = 0,
                int64_t spans = INT32_MAX) const;
  void multiply(const Operands& operands, const WorkItem& item, const ItemScratch& scratch) const;

  // The same for all of the operands, shared among threads.
  void quantize(const Operands& operands, const WorkQueue& queue) const;
  void multiply(const Operands& operands, const WorkQueue& queue, const ItemScratch& scratch) const;

 private:
  const Matrix& first() const { return *factors_[0].matrix; }
  void write_results(const Operands& operands, const BlockProduct& product,
                     int64_t first_row) const;

  std::vector<Factor> factors_;
  std::shared_ptr<const ColumnEnergies> energies_;
  std::optional<op::Map> finish_;
  Options options_;
  Kernels kernels_;
  Unpackers unpackers_{};
  int64_t spans_;
  int64_t block_room_ = 0;
};

}  // namespace tileq::cpu
