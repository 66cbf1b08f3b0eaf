// Choosing kernels and the shapes of their launches, apart from launching them.
#pragma once

#include "backends/cuda/choices.h"
#include "backends/cuda/device.h"

namespace tileq::cuda {

Method choose_method(const Layout& layout, const Choices& choices, int64_t tokens, bool sensitive);

struct MatmulPlan {
  enum class Kind { kGemv, kFew, kMany, kWgmma };

  Method method = Method::kFloat;
  Kind kind = Kind::kGemv;
  Launch launch{};  // These are not for gemv, which plan_gemv shapes.
  WorkSplit split{};
  int most_segments = 0;  // For experts.

  // For wgmma, a segment starts up to seven tokens into its patch.
  int segment_tokens() const { return split.patch_tokens - (kind == Kind::kWgmma ? 8 : 0); }
  int64_t workspace_bytes() const;
};

// The plan has another method than the one that is wanted if that has no kernel for the case.
MatmulPlan plan_matmul(const Layout& layout, const MatrixView& matrix, int64_t tokens,
                       Method method, const DeviceInfo& device, const Choices& choices = {});

// Deals the parts' rows to about so many blocks.
Launch plan_gemv(GemvArguments& arguments, int parts, int blocks);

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
                        Method method, const DeviceInfo& device, const Choices& choices);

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
Launch plan_merge(const SplitSums& sums);
// Enough for any plan of up to so many tokens.
int64_t attention_workspace_bytes(const AttentionArguments& shape, int64_t tokens,
                                  const DeviceInfo& device);

}  // namespace tileq::cuda
