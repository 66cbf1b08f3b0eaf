// What the kernels of matmuls are given, in the manner of arguments.h.
#pragma once

#include "backends/cuda/arguments.h"

namespace tileq::cuda {

// What a matrix multiplies. For a stack, the pairs take the place of tokens.
struct Operand {
  Rows rows;
  NormView norm{};
  const float* routes = nullptr;  // Null unless it is a stack.
  int used = 1;
  bool is_shared = true;  // All of a token's experts read one vector, and otherwise each its own.

  constexpr const float* vector_of(int pair, int columns) const {
    return rows.at(pair / used, is_shared ? 0 : pair % used * columns);
  }
  constexpr const float* expert_of(int64_t pair) const {
    return routes + pair + pair / used * used;
  }
};

// Every gated activation in one formula, which kernels apply without a branch:
// g * (u + offset) / (1 + 2^(slope * g + cubic * g^3)), for g <= limit and |u| <= limit.
struct Gate {
  float slope = 0;
  float cubic = 0;
  float limit = 0;
  float offset = 0;

  constexpr bool exists() const { return slope != 0; }
};

// What becomes of a matrix's sums. With a gate, each tile is 8 rows of the gate and then 8 of the
// up projection, and gives 8 results.
struct Output {
  float* out;
  int width;
  int stride;
  const float* bias = nullptr;  // For each stored row, padding included.
  Gate gate{};
  Addends addends{};
};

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

// wgmma reads activations from shared memory, where rows of 128 bytes have their 16-byte pieces
// shuffled by the row's number. They lie like that here already, so plain copies bring them.
//
// A plane is such a row for each tile column and token. Plane 0 is int8, and planes 1 and 2 are the
// same as fp16. A token with outliers has a negative int8 scale, which calls for the fp16.
struct SwizzledRecords {
  static constexpr int kRowBytes = 128;
  static constexpr int kAlignment = 8 * kRowBytes;

  uint8_t* start;
  int tile_columns;
  int tokens;  // A multiple of 8.

  static constexpr int piece_at(int token, int piece) { return 16 * (piece ^ (token % 8)); }

  constexpr int64_t index(int plane, int column, int token) const {
    return (int64_t{plane} * tile_columns + column) * tokens + token;
  }
  constexpr uint8_t* row(int plane, int column, int token) const {
    return start + kRowBytes * index(plane, column, token);
  }
  constexpr uint8_t* scale(bool of_halves, int column, int token) const {
    return row(3, 0, 0) + 4 * index(of_halves ? 1 : 0, column, token);
  }
  constexpr int64_t bytes() const { return kRowBytes * index(3, 0, 0) + 4 * index(2, 0, 0); }
};

inline constexpr int kQuantizeWarps = kNormWarps;
inline constexpr int kWarpRecords = 4;  // How many a warp makes at a time.

struct QuantizeArguments {
  Operand x;
  const float* energies;
  const int32_t* pairs;  // Unless null, the pair that stands for each token.
  uint8_t* records;
  uint8_t* outliers;
  SwizzledRecords swizzled;  // Unless it starts at null, it takes the place of those two.
  int32_t* counters;         // To set to zero, for the matmuls that follow.
  int counter_count;
  int tokens;
  int columns;
  Method method;
};

// Stream-k: the steps of all patches of the output are dealt to the blocks in consecutive ranges
// that differ in length by one at most. A block that gets part of a patch leaves its sums in one of
// its two slots of the workspace, and the last such block to end adds them up.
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

struct MatmulArguments {
  MatrixView matrix;
  Output output;
  const uint8_t* records;
  const uint8_t* outliers;
  SwizzledRecords swizzled;  // For wgmma.
  float* workspace;
  int32_t* counters;  // kTileKernelWarps for each block, at zero before and after.
  int tokens;
  WorkSplit split;
  // Null unless the matrix is a stack. Segments then stand for the patches of tokens, and token t's
  // results go to row pairs[t].
  const Segment* segments = nullptr;
  const int32_t* pairs = nullptr;
  bool folds = false;     // Whether wgmma may take int8.
  bool gives_up = false;  // In a self-check, a wait that should have ended long ago does so.
};

inline constexpr int kTileKernelWarps = 8;
inline constexpr int kFewTokens = 16;

// The most tokens that share one unpacking of a tile. Their sums have to fit in registers.
constexpr int most_tokens(Method method) { return method == Method::kFolded ? 128 : 64; }
// Tokens are skipped or swept this many at a time.
constexpr int token_stride(int kernel_tokens) { return std::max(8, kernel_tokens / 4); }

inline constexpr int kWarpgroupThreads = 4 * kWarpLanes;
inline constexpr int kWgmmaThreads = kTileKernelWarps * kWarpLanes + kWarpgroupThreads;
inline constexpr int kWgmmaRowPanels = kTileKernelWarps / kRowPanelTiles;
inline constexpr int kWgmmaTokens = 64;  // In one instruction.
inline constexpr int kWgmmaMostTokens = 4 * kWgmmaTokens;

// The shared memory of the wgmma kernel: the book, two barriers for each stage, and the stages.
// A stage has 256 tokens of int8 or 128 of fp16, their scales, which of the two it is, and weights.
struct WgmmaShared {
  static constexpr int kMostStages = 4;
  static constexpr int kScalesAt = kWgmmaMostTokens * SwizzledRecords::kRowBytes;
  static constexpr int kKindAt = kScalesAt + 4 * kWgmmaMostTokens;
  static constexpr int kWeightsAt = kKindAt + 128;

  int book_bytes;
  int tile_bytes;

  static constexpr int aligned(int bytes) {
    return (bytes + SwizzledRecords::kAlignment - 1) / SwizzledRecords::kAlignment *
           SwizzledRecords::kAlignment;
  }
  constexpr int filled_at(int stage) const { return book_bytes + 16 * stage; }
  constexpr int emptied_at(int stage) const { return filled_at(stage) + 8; }
  constexpr int stage_bytes() const { return aligned(kWeightsAt + kTileKernelWarps * tile_bytes); }
  constexpr int stage_at(int stage) const {
    return aligned(filled_at(kMostStages)) + stage * stage_bytes();
  }
};

inline constexpr int kGemvTokens = 2;
inline constexpr int kGemvWarps = 12;  // Two blocks of more would leave a thread too few registers.
inline constexpr int kGemvParts = 4;
inline constexpr int kGemvMostTiles = 64;

// The shared memory of gemv: the book, the sums of norms, the warps' sums, and the activations.
// For floats they stay floats. Otherwise they are records, each followed by its outliers.
struct GemvShared {
  static constexpr int kSumsBytes = kGemvTokens * kTileRows * 4;

  int book_bytes;
  int tiles;  // For each block.
  int tile_columns;
  bool is_coded;

  constexpr int norm_at(int token) const { return book_bytes + token * kNormBytes; }
  // Each warp has some of one tile or more. Those ranges follow one another, so no two agree here.
  constexpr int sums_at(int tile, int warp) const {
    return norm_at(kGemvTokens) + (tile + warp) * kSumsBytes;
  }
  constexpr int column_bytes() const {
    return is_coded ? 2 * record_bytes(Method::kDirect) : 4 * kTileColumns;
  }
  constexpr int record_at(int token, int column) const {
    return sums_at(tiles, kGemvWarps) + (token * tile_columns + column) * column_bytes();
  }
};

// One launch serves several matrices of one operand, whatever their formats.
struct GemvArguments {
  struct Part {
    MatrixView matrix;
    Output output;
    int first_block = INT32_MAX;
  };

  Operand x;
  Part parts[kGemvParts]{};
  int tokens = 0;
  int tiles = 0;      // For each block.
  BlendView blend{};  // To add before the addends.
  // Unless this is null, the last of the blocks to end goes on to route the tokens.
  int32_t* counter = nullptr;
  int blocks = 0;
  RouteArguments route{};
};

inline constexpr int kDequantizeWarps = 4;

// The whole matrix as fp16 rows, padded like the tiles. Only benchmarks' baseline wants it.
struct DequantizeArguments {
  MatrixView matrix;
  uint16_t* out;
};

}  // namespace tileq::cuda
