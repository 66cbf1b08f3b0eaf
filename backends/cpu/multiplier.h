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
  ActivationBuffer activations;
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
  // Of each block. See Multiplier::block_parts.
  int first_row = 0;
  int end_row = kBlockRows;

  // Item `index`, where each block is that many items.
  static WorkItem part(int64_t index, int64_t parts, int64_t first_token, int64_t tokens) {
    const auto rows = static_cast<int>(kBlockRows / parts);
    const auto first_row = static_cast<int>(index % parts) * rows;
    return {index / parts, 1, first_token, tokens, first_row, first_row + rows};
  }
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
  int64_t spans() const { return spans_; }  // Of activations, for each token.
  int64_t room_bytes() const { return kMaxItemBlocks * block_room_; }
  Plan plan(int64_t tokens) const { return choose_plan(first().format(), request_, tokens); }
  // How many work items to make of each block, if the threads share that many blocks: 1, or one for
  // each row panel.
  int64_t block_parts(const Plan& plan, int64_t blocks, int threads) const;

  // Puts `row`, or up to `spans` of its spans from `first_span`, among the operands' activations.
  void prepare(const Operands& operands, int64_t token, const float* row, int64_t first_span = 0,
               int64_t spans = INT32_MAX) const;
  void multiply(const Operands& operands, const WorkItem& item, const ItemScratch& scratch) const;

  // The same for all of the operands, shared among threads.
  void multiply(const Operands& operands, const WorkQueue& queue, const ItemScratch& scratch) const;

 private:
  const Matrix& first() const { return *factors_[0].matrix; }
  void write_results(const Operands& operands, const BlockProduct& product,
                     int64_t first_row) const;

  std::vector<Factor> factors_;
  std::shared_ptr<const ColumnEnergies> energies_;
  std::optional<op::Map> finish_;
  PlanRequest request_;
  const Kernels* kernels_;
  Unpackers unpackers_{};
  int64_t spans_;
  int64_t block_room_ = 0;
};

}  // namespace tileq::cpu
