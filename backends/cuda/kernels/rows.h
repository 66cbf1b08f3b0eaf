// The kernels that treat each token's row, or each value, on its own.
#pragma once

#include <numbers>

#include "backends/cuda/kernels/unpacker.h"
#include "backends/cuda/kernels/vectors.h"

namespace tileq::cuda::TILEQ_TARGET {

// Block (x, y) calls Body::at(arguments, row x, column) for piece y of Body::width(arguments).
template <class Body>
struct EachValue {
  using Arguments = typename Body::Arguments;
  static constexpr const char* kName = Body::kName;
  static constexpr int kThreads = kPieceThreads;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) {
    TILEQ_UNROLLED
    for (int i = 0; i < kPieceColumns; i += kThreads) {
      const int column = block_y() * kPieceColumns + i + thread_index();
      if (column < Body::width(a)) Body::at(a, block_x(), column);
    }
  }
};

// Reads any layout but the grouped ones, slowly, to the same bits as decode_row.
struct Embed {
  using Arguments = EmbedArguments;
  static constexpr const char* kName = "embed";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.matrix.columns; }

  static TILEQ_DEVICE uint32_t field(const Layout& layout, const uint8_t* words, int bits, int j) {
    if (bits == 0) return 0;
    const int t = j % 16 / 4;
    const int bit = 4 * layout.nibble_of(j / 16 * 4 + j % 4) + t / bits * bits;
    return load<uint32_t>(words + t % bits * 4) >> bit & ((1U << bits) - 1);
  }

  // These two lack any shift that is in the scale.
  static TILEQ_DEVICE int plain_level(const Arguments& a, const uint8_t* tile, int row,
                                      int column) {
    const Layout& layout = a.layout;
    const int slice = column / kSliceColumns;
    const int j = column % kSliceColumns;
    const uint32_t code = field(layout, tile + layout.low_at(row, slice), layout.low_bits(), j) |
                          field(layout, tile + layout.high_at(row, slice), layout.high_bits(), j)
                              << layout.low_bits();
    const uint32_t byte =
        layout.has_table ? a.matrix.table[code / 4] >> (code % 4 * 8) & 255 : code;
    int level = static_cast<int>(byte) - layout.offset;
    if (layout.has_shift_bits()) {
      const int shifts = load<uint8_t>(tile + layout.shifts_at() + Layout::paired(row));
      level += layout.shift * (shifts >> (column / layout.group_weights) & 1);
    }
    return level;
  }

  static TILEQ_DEVICE int codeword_level(const Arguments& a, const uint8_t* tile, int row,
                                         int column) {
    const Layout& layout = a.layout;
    const auto bits_at = [&](int at, int bits) {
      return uint32_t{load<uint8_t>(tile + at / 8)} >> (at % 8) & ((1U << bits) - 1);
    };
    uint32_t code = 0;
    TILEQ_ROLLED
    for (int first = 0; first < layout.code_bits; first += layout.code_plane_bits(first)) {
      code |= bits_at(layout.code_field_at(first, row, column), layout.code_plane_bits(first))
              << first;
    }
    const int j = column % layout.code_weights;
    int level = 0;
    if (layout.is_trellis) {
      uint32_t state = code + Trellis::kSeedOffset;
      TILEQ_ROLLED
      for (int i = 0; i <= j; ++i) state *= Trellis::kMultiplier;
      level = Trellis::level(state);
    } else {
      const auto entry = load<uint32_t>(a.matrix.book + 4 * (code % (1U << layout.index_bits())));
      level = layout.has_octet_book()
                  ? load<uint8_t>(a.matrix.book + layout.letters_at() + (entry >> (4 * j) & 3))
                  : static_cast<int>(entry >> (8 * j) & 255);
      level -= layout.offset;
    }
    if (layout.has_signs && bits_at(layout.sign_at(row, column), 1) != 0) level = -level;
    return level + layout.shift * static_cast<int>(code >> layout.index_bits());
  }

  static TILEQ_DEVICE float decode(const Arguments& a, const uint8_t* tile, int row, int column,
                                   float scale) {
    const Layout& layout = a.layout;
    int level = layout.has_codewords() ? codeword_level(a, tile, row, column)
                                       : plain_level(a, tile, row, column);
    const auto half_at = [&](int start, int index) {
      return half_to_float(load<uint16_t>(tile + start + 2 * index));
    };
    const int slot = layout.group_slot(row, column / kSliceColumns,
                                       column % kSliceColumns / layout.group_weights);
    if (layout.scale_kind == ScaleKind::kHalfPerSpan) {
      scale = half_at(layout.scales_at(), Layout::paired(row));
    }
    const int bits = layout.scale_bits();
    const auto group_field = [&](int start) {
      return load<uint32_t>(tile + start + slot * bits / 32 * 4) >> (slot * bits % 32);
    };
    uint32_t own = group_field(layout.group_scales_at());
    if (layout.has_zeros) {
      level += layout.offset - load<uint8_t>(tile + layout.minimums_at() + slot);
      return as_float(own) * static_cast<float>(level);
    }
    if (layout.has_e4m3_scales()) return e4m3_value(own) * static_cast<float>(level);
    if (layout.has_shifts_in_scales) {
      level += layout.shift * static_cast<int>(own & 1);
      own |= 1;
    }
    scale *= layout.has_power_scales()
                 ? power_value(own)
                 : layout.unit * field_value(bits, own, layout.first_scale, layout.scale_step);
    float minimum =
        layout.has_minimums ? field_value(bits, group_field(layout.minimums_at()), 0) : 0;
    if (layout.has_minimum_scales())
      minimum *= half_at(layout.minimum_scales_at(), Layout::paired(row));
    return scale * static_cast<float>(level) - minimum;
  }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t token, int column) {
    const int64_t row = load<int32_t>(a.rows + token);
    const uint8_t* tile =
        a.matrix.tiles + a.layout.tile_at(row, column / kTileColumns, a.matrix.tile_columns);
    const auto tile_row = static_cast<int>(row % kTileRows);
    const int element = a.layout.element_at(tile_row, column % kTileColumns);
    float value = 0;
    switch (a.layout.element) {
      case Element::kFloat32:
        value = load<float>(tile + element);
        break;
      case Element::kFloat16:
      case Element::kFloat8:  // Held as fp16.
        value = half_to_float(load<uint16_t>(tile + element));
        break;
      case Element::kBfloat16:
        value = as_float(uint32_t{load<uint16_t>(tile + element)} << 16);
        break;
      case Element::kCoded:
        value = decode(a, tile, tile_row, column % kTileColumns,
                       a.matrix.row_scales == nullptr ? 1 : load<float>(a.matrix.row_scales + row));
    }
    store(a.out + token * a.matrix.columns + column, value);
  }
};

struct Gather {
  using Arguments = GatherArguments;
  static constexpr const char* kName = "gather";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.width; }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t row, int column) {
    const int64_t expert =
        a.routes == nullptr
            ? 0
            : static_cast<int64_t>(load<float>(a.routes + row + row / a.used * a.used));
    const auto source = load<int32_t>(a.sources + expert * a.width + column);
    store(a.out + row * a.width + column,
          source < 0 ? 0 : load<float>(a.x + row / a.sharing * a.x_stride + source));
  }
};

struct Copy {
  using Arguments = CopyArguments;
  static constexpr const char* kName = "copy";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.width; }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t row, int column) {
    const int64_t source = a.rows == nullptr ? row : load<int32_t>(a.rows + row);
    const auto x = load<float>(a.x.at(source, column));
    const int64_t index = row * a.width + column;
    if (!a.to_halves) return store(static_cast<float*>(a.out) + index, x);
    store(static_cast<uint16_t*>(a.out) + index, static_cast<uint16_t>(pack_halves(x, 0)));
  }
};

struct Concat {
  using Arguments = ConcatArguments;
  static constexpr const char* kName = "concat";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.width; }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t row, int column) {
    const float* from = column < a.left_width
                            ? a.left + row * a.left_width + column
                            : a.right + row * (a.width - a.left_width) + column - a.left_width;
    store(a.out + row * a.width + column, load<float>(from));
  }
};

struct Map {
  using Arguments = MapArguments;
  static constexpr const char* kName = "map";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.width; }

  static TILEQ_DEVICE float gelu(float x) {
    return x / (1 + expf(-kGeluSlope * x * fmaf(kGeluCubic * x, x, 1)));
  }

  static TILEQ_DEVICE float apply(Function function, float parameter, float a, float b) {
    switch (function) {
      case Function::kScale:
        return a * parameter;
      case Function::kSoftCap:
        return parameter * tanhf(a / parameter);
      case Function::kGelu:
        return gelu(a);
      case Function::kAdd:
        return a + b;
      case Function::kMultiply:
        return a * b;
      case Function::kSwiglu:
        return a / (1 + expf(-a)) * b;
      case Function::kGeglu:
        return gelu(a) * b;
      case Function::kSigmoidGate:
        return b / (1 + expf(-a));
      case Function::kClampedSwiglu:
        // Unlike fminf and fmaxf, these let a NaN through.
        a = std::min(a, parameter);
        b = std::max(std::min(b, parameter), -parameter);
        return a / (1 + expf(-kClampedSwigluSlope * a)) * (b + 1);
    }
    return a;
  }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t row, int column) {
    store(a.out + row * a.width + column,
          apply(a.function, a.parameter, load<float>(a.a.at(row, column)),
                a.b.first == nullptr ? 0 : load<float>(a.b.at(row, column))));
  }
};

struct Angles {
  using Arguments = AnglesArguments;
  static constexpr const char* kName = "angles";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.pairs; }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t row, int pair) {
    const float angle =
        static_cast<float>(load<int32_t>(a.positions + row)) * load<float>(a.frequencies + pair);
    // sinf would do this reduction too, but in local memory.
    const double turns = angle * (std::numbers::inv_pi / 2);
    float sine = 0;
    float cosine = 0;
    sin_cos_pi(static_cast<float>(2 * (turns - rint(turns))), sine, cosine);
    store(a.out + 2 * row * a.pairs + pair, a.magnitude * cosine);
    store(a.out + (2 * row + 1) * a.pairs + pair, a.magnitude * sine);
  }
};

struct Rope {
  using Arguments = RopeArguments;
  static constexpr const char* kName = "rope";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.width; }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t row, int column) {
    const int j = column % a.head_size;
    const float* head = a.x.at(row, column - j);
    const auto value = [&](int i) { return load<float>(head + i); };
    store(a.out + row * a.width + column, turned(a.rope, row, j, value(j), value));
  }
};

// A block for each piece.
struct Norm {
  using Arguments = NormArguments;
  static constexpr const char* kName = "norm";
  static constexpr int kThreads = kNormWarps * kWarpLanes;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) {
    const int row = block_x() / a.pieces;
    const int first = block_x() % a.pieces * a.length;
    const float* x = a.x.at(row, first);
    const Normalizer normalizer = Normalizer::of_block(a.norm, x, a.length, shared_memory());
    for (int j = thread_index(); j < a.length; j += block_threads()) {
      const int64_t index = int64_t{block_x()} * a.length + j;
      float value = normalizer.apply(a.norm, load<float>(x + j), j);
      if (a.gate.first != nullptr)
        value = Map::apply(a.function, a.parameter, load<float>(a.gate.at(row, first + j)), value);
      store(a.out + index, with_addends(a.addends, index, value));
    }
  }
};

// A block for each row.
struct GateRows {
  using Arguments = GateRowsArguments;
  static constexpr const char* kName = "gate_rows";
  static constexpr int kThreads = kPieceThreads;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) {
    const int64_t row = block_x();
    const float* x = a.x.at(row, 0);
    const bool norms = a.norm.gain != nullptr;
    const Normalizer normalizer =
        norms ? Normalizer::of_block(a.norm, x, a.length, shared_memory()) : Normalizer();
    float score = 0;
    for (int j = thread_index(); j < a.length; j += block_threads()) {
      const auto value = load<float>(x + j);
      score = fmaf(norms ? normalizer.apply(a.norm, value, j) : value, load<float>(a.vector + j),
                   score);
    }
    const float factor = 1 / (1 + expf(-sum_of_block(score, shared_memory() + kNormBytes)));
    for (int j = thread_index(); j < a.width; j += block_threads())
      store(a.out + row * a.width + j, load<float>(a.y + row * a.width + j) * factor);
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
