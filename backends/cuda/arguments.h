// What each kernel is given. Pointers are to device memory, and plain rows of floats are dense.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cuda/layout.h"
#include "ggml/function.h"
#include "ggml/routing.h"

namespace tileq::cuda {

// A grouped format's table goes on with its unrounded levels as fp16, from these words.
inline constexpr int kLowBytesTable = 4;
inline constexpr int kHighBytesTable = 8;

struct MatrixView {
  const uint8_t* tiles;
  const float* row_scales;  // Null unless the format has them.
  int rows;                 // Of one matrix. In a stack, each is padded to whole row panels.
  int columns;
  int tile_columns;
  uint32_t table[16];  // level + Layout::offset, a byte for each code.
  const uint8_t* book = nullptr;
  const float* energies = nullptr;  // See ColumnEnergies. Null for floats.
  int book_bytes = 0;
  int tile_bytes = 0;
  int branch = 0;  // Its layout's place in kLayouts.

  constexpr int padded_rows() const {
    return (rows + kRowPanelHeight - 1) / kRowPanelHeight * kRowPanelHeight;
  }
  constexpr int row_panel_bytes() const { return kRowPanelTiles * tile_bytes; }
  // One tile column of the row panel that holds a row. A stack's rows count straight through.
  constexpr const uint8_t* row_panel(int row, int column) const {
    return tiles + (int64_t{row / kRowPanelHeight} * tile_columns + column) * row_panel_bytes();
  }
};

// Rows of floats, which may be some columns of wider ones: see op::Columns.
struct Rows {
  const float* first = nullptr;
  int stride = 0;
  int count = INT32_MAX;  // Of each piece,
  int piece = 0;          // and the distance between pieces.

  constexpr const float* at(int64_t row, int column) const {
    return first + row * stride +
           (column < count ? column : column / count * piece + column % count);
  }
};

// An op::Norm, unless the gain is null.
struct NormView {
  const float* gain = nullptr;
  const float* bias = nullptr;
  float epsilon = 0;
  bool centered = false;
};

// An op::Rope, unless the angles are null.
struct RopeView {
  const float* angles = nullptr;
  int pairs = 0;
  bool adjacent_pairs = false;
};

// An input that a kernel reads a vector at a time, with its Prelude.
struct Vectors {
  Rows rows{};
  NormView norm{};
  RopeView rope{};
  bool turns_first = false;
};

// Dense rows to add to a result, in order, or nulls.
struct Addends {
  const float* first = nullptr;
  const float* second = nullptr;
};

// A pair is one token's use of one expert, and is numbered token * used + slot. Pairs are sorted by
// expert and then take the place of tokens. They are cut into segments that each fit a patch.
struct alignas(16) Segment {
  int first_row;  // Of the expert, in the stack.
  int first_token;
  int tokens;  // 0 past the last segment.
  int unused = 0;
};

struct RouteArguments {
  Rows scores;
  float* out;
  int experts;
  int used;
  RoutingRule rule{};
  const float* bias = nullptr;
  const float* scales = nullptr;

  constexpr int shared_bytes() const { return 4 * (experts + rule.groups); }
};

struct GivenRouteArguments {
  const float* indices;
  const float* routing_weights;
  float* out;
  int experts;
  int used;
};

inline constexpr int kSortWarps = 8;

struct SortArguments {
  const float* routes;
  int32_t* pairs;
  Segment* segments;
  int tokens;
  int experts;
  int used;
  int expert_rows;  // With their padding.
  int segment_tokens;
  int most_segments;
};

// An op::Blend, unless x is null.
struct BlendView {
  const float* x = nullptr;
  const float* routes = nullptr;
  int width = 0;
  int used = 0;
};

struct BlendArguments {
  BlendView blend;
  float* out;
  Addends addends;
};

// A SequencePart, of ggml/batch.h.
struct alignas(16) PartView {
  int sequence;
  int position;
  int first;
  int count;
};

// The lists of a CheckedBatch. They are read from memory, so that a recording can be replayed.
struct BatchView {
  const PartView* parts;
  const int32_t* tokens;
  const int32_t* sequences;
  const int32_t* positions;
  const int32_t* output_tokens;
  const int32_t* order;
};

struct EmbedArguments {
  MatrixView matrix;
  Layout layout;
  const int32_t* rows;  // Of the matrix, for each token.
  float* out;
};

inline constexpr int kNormWarps = 16;
// Of shared memory, for the two sums over a block that a norm takes.
inline constexpr int kNormBytes = 2 * kNormWarps * 4;

struct NormArguments {
  Rows x;
  NormView norm;
  float* out;
  int length;
  int pieces;
  Addends addends;
  Rows gate{};  // Unless it is null, the result is the function of it and the norm.
  Function function{};
  float parameter = 0;
};

struct GateRowsArguments {
  Rows x;
  NormView norm;
  const float* vector;
  const float* y;
  float* out;
  int length;  // Of x and the vector.
  int width;
};

// Kernels that make each value of a row on its own take a block for each row and each piece.
inline constexpr int kPieceThreads = 128;
inline constexpr int kPieceColumns = 4 * kPieceThreads;

struct MapArguments {
  Rows a;
  Rows b;  // Null for a function of one value.
  float* out;
  int width;
  Function function;
  float parameter;
};

struct CopyArguments {
  Rows x;
  void* out;
  int width;
  const int32_t* rows = nullptr;  // Unless null, the row of x for each row of out.
  bool to_halves = false;
};

struct ConcatArguments {
  const float* left;
  const float* right;
  float* out;
  int left_width;
  int width;
};

struct GatherArguments {
  const float* x;
  const int32_t* sources;
  float* out;
  int width;
  int x_stride;
  // Unless null, the rows are pairs, and each expert has its own sources.
  const float* routes = nullptr;
  int used = 1;
  int sharing = 1;  // How many pairs read each row of x.
};

struct AnglesArguments {
  const float* frequencies;
  const int32_t* positions;
  float* out;
  int pairs;
  float magnitude;
};

struct RopeArguments {
  Rows x;
  RopeView rope;
  float* out;
  int width;
  int head_size;
};

// A block adds to a square of the sums, unless that lies above their diagonal.
inline constexpr int kGramSide = 128;
inline constexpr int kGramDepth = 16;  // Rows at a time.
inline constexpr int kGramThreads = 256;

struct GramArguments {
  const float* x;
  float* sums;
  int rows;
  int width;
};

// One thread counts through `rounds` before it stores *from + 1. A launch that does not wait for
// the one before it reads too early.
struct RelayArguments {
  const uint32_t* from;
  uint32_t* to;
  int rounds;
};

// Each warp issues kSpinProducts int8 or fp16 mma instructions a round, and nothing else.
inline constexpr int kSpinProducts = 8;
struct SpinArguments {
  uint32_t* out;
  int rounds;
  bool halves;
};

// One warp applies a primitive to 12 words for each lane, and writes 4 for each.
enum class Primitive {
  kPermute,
  kDot4,
  kHalves,
  kShuffleAndBallot,
  kMmaInt8K16,
  kMmaInt8K32,
  kMmaHalves,
  kLoadMatrices,
  kLoadMatricesTransposed,
  kApproximations,
};
struct ProbeArguments {
  const uint32_t* in;
  uint32_t* out;
  Primitive primitive;
};

}  // namespace tileq::cuda
