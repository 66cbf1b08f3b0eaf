// Choosing kernels and the shapes of their launches, apart from launching them.
#pragma once

#include <optional>

#include "backends/cuda/device.h"
#include "ggml/backend.h"

namespace tileq::cuda {

struct Choices {
  Precision precision = Precision::kFast;
  std::optional<Method> method{};  // Followed wherever the format allows it.
};

Method choose_method(const Layout& layout, const Choices& choices, int64_t tokens, bool sensitive);

struct MatmulPlan {
  enum class Kind { kGemv, kFew, kMany };

  Method method = Method::kFloat;
  Kind kind = Kind::kGemv;
  Launch launch{};
  WorkSplit split{};      // Not for gemv.
  int most_segments = 0;  // For experts.

  int segment_tokens() const { return kind == Kind::kGemv ? kGemvTokens : split.patch_tokens; }

  bool needs_second_pass() const { return kind != Kind::kGemv && split.splits_patches(); }
  int64_t workspace_bytes() const;
};

MatmulPlan plan_matmul(const Layout& layout, const MatrixView& matrix, int64_t tokens,
                       Method method, const DeviceInfo& device);

// How tokens use a stack of experts.
struct Routing {
  int64_t tokens;
  int experts;
  int used;

  int64_t pairs() const { return tokens * used; }
  // What an expert's kernel is chosen for: twice the mean, so that most have one segment.
  int64_t expected_tokens() const { return std::min(tokens, ceil_div(2 * pairs(), experts)); }
};

// The host does not know the segments, so it launches blocks for as many as there can be.
MatmulPlan plan_experts(const Layout& layout, const MatrixView& matrix, const Routing& routing,
                        Method method, const DeviceInfo& device);

// For a kernel that makes each of `width` values of each row on its own.
Launch plan_each_value(int64_t rows, int64_t width);

Launch plan_dequantize(const MatrixView& matrix);

struct AttentionPlan {
  int query_tiles = 0;
  Launch launch{};  // Its z is the number of splits.
};

// Both read only the sizes in `shape`. Each of the batch's parts gets blocks enough for the
// longest.
AttentionPlan plan_attention(const AttentionArguments& shape, int64_t parts, int64_t longest_part,
                             const DeviceInfo& device);
// Enough for any plan of up to so many tokens.
int64_t attention_workspace_bytes(const AttentionArguments& shape, int64_t tokens,
                                  const DeviceInfo& device);

}  // namespace tileq::cuda
