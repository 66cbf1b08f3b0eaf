#pragma once

#include <array>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "models/checkpoint/json_file.h"

namespace tileq {

// What a checkpoint's tensors cannot say for themselves. Widths, symmetry and column orders are
// taken from the tensors, so per-module overrides need no patterns.
struct QuantizationConfig {
  enum class Scheme { kAny, kGptq, kAwq, kPackQuantized, kFp8, kMxfp4 };
  using BlockShape = std::array<int64_t, 2>;  // Rows and columns.

  // How GPTQ's zero points are stored. The last two differ only after a zero point of 0.
  enum class Zeros {
    kAsTheyAre,
    kLessOne,       // Each field wraps on its own.
    kLessOneWords,  // The ones were subtracted from whole words, so a field borrows from the next.
  };

  Scheme scheme = Scheme::kAny;
  Zeros zeros = Zeros::kAsTheyAre;
  bool keeps_low_zeros = false;  // Its producer is known to save a zero point of 0 soundly.
  // What it claims for every module.
  bool symmetric = false;
  bool asymmetric = false;
  bool act_order = false;
  std::set<int64_t> group_sizes;      // All that it mentions.
  std::set<BlockShape> block_shapes;  // Likewise, for FP8.
  std::vector<std::filesystem::path> files;
};

// From config.json, whose contents are `config`, and the producers' own files beside it. Refuses
// layouts that tileq does not read.
QuantizationConfig read_quantization_config(const std::filesystem::path& folder,
                                            const Json& config);

// `subject` is the key or tensor that shows it.
[[noreturn]] void refuse_marlin(const std::string& subject);
[[noreturn]] void refuse_llm_int8(const std::string& subject);
[[noreturn]] void refuse_mlx(const std::string& subject);
[[noreturn]] void refuse_scale_strategy(const std::string& subject, const std::string& strategy);

}  // namespace tileq
