#pragma once

#include <memory>

#include "backends/cpu/backend.h"
#include "tools/bench/cpu_ceilings.h"

namespace tileq {

struct AttentionShape {
  int64_t heads = 32;
  int64_t key_heads = 8;
  int64_t head_size = 128;
  int64_t depth = 8192;  // Positions that are in the cache already.
};

// One layer's attention on the CPU, over as many copies of its cache as fill `bytes`.
class AttentionBench {
 public:
  // `limits` gives the most tokens of a batch, and the cache's types.
  AttentionBench(const cpu::Options& options, const AttentionShape& shape, Limits limits,
                 int64_t bytes);

  // Of one batch at the depth.
  double seconds(int64_t tokens);
  double operations(int64_t tokens) const;
  double cache_bytes() const { return position_bytes() * static_cast<double>(shape_.depth); }

  std::string_view method(int64_t tokens) const { return is_packed(tokens) ? "int16" : "float"; }
  double ceiling_of_operations(int64_t tokens) const;
  double ceiling_of_bytes() const { return ceilings_.bytes(); }

 private:
  double position_bytes() const;
  bool is_packed(int64_t tokens) const;
  void run(int32_t sequence, int64_t position, int64_t tokens);

  cpu::Options options_;
  AttentionShape shape_;
  Limits limits_;
  CpuCeilings ceilings_;
  std::vector<float> input_;
  std::unique_ptr<Program> program_;
};

}  // namespace tileq
