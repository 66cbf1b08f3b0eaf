// What each kernel is given. Pointers are to device memory, and rows of floats are dense.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cuda/layout.h"
#include "backends/half_range.h"
#include "ggml/function.h"
#include "ggml/routing.h"
#include "ggml/temperature.h"

namespace tileq::cuda {

struct MatrixView {
  const uint8_t* tiles;
  const float* row_scales;  // Null unless the format has them.
  int rows;                 // Of one matrix. In a stack, each is padded to whole row panels.
  int columns;
  int tile_columns;
  uint32_t table[16];  // level + Layout::offset, a byte for each code.
  // For codewords. Their layouts share kernels, which take this branch to unpack.
  const uint8_t* book = nullptr;
  int book_bytes = 0;
  int tile_bytes = 0;
  int branch = 0;

  constexpr int padded_rows() const {
    return (rows + kRowPanelHeight - 1) / kRowPanelHeight * kRowPanelHeight;
  }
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
  const float* scores;
  float* out;
  int experts;
  int used;
  RoutingRule rule{};
  const float* bias = nullptr;
  const float* scales = nullptr;
};

struct ExpertBiasArguments {
  const float* bias;
  const float* routes;
  float* out;  // A row for each pair, to add to.
  int width;
  int used;
};

struct GivenRouteArguments {
  const float* indices;
  const float* routing_weights;
  float* out;
  int experts;
  int used;
};

inline constexpr int kSortThreads = 512;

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

struct BlendArguments {
  const float* x;
  const float* routes;
  float* out;
  int width;
  int used;
};

// A grouped format's table goes on with its unrounded levels as fp16, from these words.
inline constexpr int kLowBytesTable = 4;
inline constexpr int kHighBytesTable = 8;

// Activations are cut like tiles. A record is 128 of one token's, then a scale for each slice.
// Records are ordered by tile column and then by token. Their size is an odd multiple of 16 bytes,
// so that neighbouring tokens fall in different banks.
//
// Real models have a few activations hundreds of times the size of their neighbours, which int8
// would round to zero. They are then rounded into a second record, in `outliers`, and the first has
// what that left behind, under negative scales. A folded record needs only its first scale, and its
// second is negative only if the outliers must meet weights that are not folded.
constexpr int record_values_bytes(Method method) {
  return kTileColumns * (method == Method::kFloat ? 2 : 1);
}
constexpr int record_bytes(Method method) { return record_values_bytes(method) + 4 * kTileSlices; }

inline constexpr int kQuantizeWarps = 4;

struct QuantizeArguments {
  const float* x;
  const float* energies;  // See ColumnEnergies.
  uint8_t* records;
  uint8_t* outliers;
  int tokens;
  int columns;
  int tile_columns;
  Method method;
  const int32_t* pairs = nullptr;  // Unless null, token t is row pairs[t] / sharing of x.
  int sharing = 1;
  const float* routes = nullptr;  // With pairs: they name the experts.
  int used = 1;
};

// Stream-k: the steps of all patches of the output are dealt to the blocks in consecutive ranges
// that differ in length by one at most. A block that gets part of a patch leaves its sums in one of
// its two slots of the workspace.
//
//   patch:  |0 0 0 0 0|1 1 1 1 1|2 2 2 2 2|
//   block:  |0 0 0 0|1 1 1 1|2 2 2 2|3 3 3|
struct WorkSplit {
  int row_warps;     // A patch has this many row panels,
  int depth_warps;   // and a step this many tile columns.
  int patch_tokens;  // A multiple of the kernel's stride.
  int token_patches;
  int patches;
  int patch_steps;
  int blocks;
  int range;        // Steps for each block,
  int long_ranges;  // and one more for this many.
  int stages;       // Of the pipeline: 2 to 4.

  constexpr void deal(int among) {
    blocks = among;
    range = patches * patch_steps / blocks;
    long_ranges = patches * patch_steps % blocks;
  }
  constexpr int patch_rows() const { return row_warps * kRowPanelHeight; }
  constexpr int first_row(int patch) const { return patch / token_patches * patch_rows(); }
  constexpr int first_token(int patch) const { return patch % token_patches * patch_tokens; }
  constexpr int first_step(int block) const { return block * range + std::min(block, long_ranges); }
  constexpr int owner(int step) const {
    return step < long_ranges * (range + 1) ? step / (range + 1) : (step - long_ranges) / range;
  }
  constexpr bool splits_patches() const { return long_ranges != 0 || range % patch_steps != 0; }
  // In floats.
  constexpr int64_t slot_at(int block, int patch) const {
    const int slot = 2 * block + (first_step(block) / patch_steps == patch ? 0 : 1);
    return int64_t{slot} * patch_tokens * patch_rows();
  }
  // Of shared memory, for one tile column.
  constexpr int column_bytes(int row_panel_bytes, Method method) const {
    return row_warps * row_panel_bytes + patch_tokens * record_bytes(method);
  }
};

// out[token][row] = dot(row of matrix, token's records) + bias[row].
struct MatmulArguments {
  MatrixView matrix;
  const uint8_t* records;
  const uint8_t* outliers;
  const float* bias;  // Or null.
  float* out;
  float* workspace;
  int tokens;
  WorkSplit split;
  // Null unless the matrix is a stack. Segments then stand for the patches of tokens, and token t's
  // results go to row pairs[t].
  const Segment* segments = nullptr;
  const int32_t* pairs = nullptr;
};

inline constexpr int kTableBytes = sizeof(MatrixView::table);
// At the start of shared memory.
constexpr int table_bytes(const Layout& layout) {
  return layout.has_codewords() ? layout.book_bytes() : kTableBytes;
}

inline constexpr int kGemvTokens = 2;
inline constexpr int kGemvWarps = 16;
inline constexpr int kTileKernelWarps = 8;
inline constexpr int kFewTokens = 16;

// The most tokens that share one unpacking of a tile. Their sums have to fit in registers.
constexpr int most_tokens(Method method) { return method == Method::kFolded ? 128 : 64; }
// Tokens are skipped or swept this many at a time.
constexpr int token_stride(int kernel_tokens) { return std::max(8, kernel_tokens / 4); }

// The whole matrix as fp16 rows, padded like the tiles. Only benchmarks' baseline wants it.
struct DequantizeArguments {
  MatrixView matrix;
  uint16_t* out;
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

struct NormArguments {
  const float* x;
  const float* gain;
  const float* bias;  // Or null.
  float* out;
  int length;
  float epsilon;
  bool centered;
};

struct GateRowsArguments {
  const float* x;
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
  const float* a;
  const float* b;  // Null for a function of one value.
  float* out;
  int width;
  Function function;
  float parameter;
};

struct CopyArguments {
  const float* x;
  void* out;
  int width;
  int x_stride;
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
  const float* x;
  const float* angles;
  float* out;
  int width;
  int head_pairs;
  int pairs;  // Of those, how many turn.
  bool adjacent_pairs;
};

inline constexpr int kAttentionWarps = 4;
inline constexpr int kAttentionPositions = 32;  // At a time.
inline constexpr int kMaxHeadSize = 512;

inline constexpr int kStoreWarps = 4;

constexpr int padded_head_size(int size) {
  return size <= 64 ? 64 : size <= 128 ? 128 : size <= 256 ? 256 : kMaxHeadSize;
}

// A cache's keys or its values, in bytes from the start of a sequence's memory.
struct CacheVectors {
  int64_t elements;  // [key head][slot][padded size], of fp16 or else of int8.
  int64_t scales;    // An fp16 for each kCacheGroup of the int8.
  bool is_coded;
};

// See backends/kv_cache.h.
struct CacheView {
  uint8_t* memory;
  int64_t sequence_bytes;
  CacheVectors keys;
  CacheVectors values;
  int64_t exponents;  // [key head][slot] of CacheExponents.
  int slots;
  int window;

  constexpr uint8_t* memory_of(int64_t sequence) const {
    return memory + sequence * sequence_bytes;
  }
};

struct AttentionArguments {
  const float* queries;
  const float* keys;
  const float* values;
  CacheView cache;
  BatchView batch;
  float* out;
  float* workspace;  // [split][token][head] of head_size sums, their largest score and total.
  int tokens;
  int heads;
  int key_heads;
  int head_size;
  int padded_size;
  int part_blocks;  // For each part of the batch, along the grid's x.
  int query_tiles;  // In a block. Each is 16 queries that share a key head.
  int splits;       // Of the positions, among blocks.
  float score_scale;
  float soft_cap;      // Of base-2 scores, or 0.
  const float* sinks;  // Base-2 logits, or null.
  bool chunked;
  Temperature temperature;
};

constexpr int attention_pitch(int padded_size) { return 2 * padded_size + 16; }
// The sums of the largest heads would not fit in one warp's registers, so two warps share a tile of
// queries. Nor would a second stage of their keys and values fit in 99 KiB of shared memory.
constexpr int warps_to_a_tile(int padded_size) { return padded_size > 256 ? 2 : 1; }
constexpr int attention_stages(int padded_size) { return padded_size > 256 ? 1 : 2; }
constexpr int attention_shared_bytes(int padded_size, int query_tiles) {
  return 2 * (16 * query_tiles + attention_stages(padded_size) * kAttentionPositions) *
         attention_pitch(padded_size);
}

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
