// The kernels in plain C++: for any CPU, and as the definition of the others.
#include "base/simd/scalar.h"

#include "backends/cpu/kernels/ceilings.h"
#include "backends/cpu/kernels/packed_kernels.h"
#include "backends/cpu/kernels/prelude.h"
#include "backends/cpu/kernels/rows.h"
#include "quants/decode.h"

namespace tileq::cpu {
namespace {

void choose_scales(const ActivationSpec& spec, const float* x, int count, ActivationSpan& out) {
  out.scales = {};
  for (int j = 0; j < count; ++j) {
    float& scale = out.scales[j / spec.scale_weights];
    scale = std::isnan(x[j]) ? std::numeric_limits<float>::infinity()
                             : std::max(scale, std::fabs(x[j]) / 127);
  }
}

void quantize(const ActivationSpec& spec, const float* x, int count, ActivationSpan& out) {
  out.values = {};
  out.starts = {};
  out.sums = {};
  for (int j = 0; j < count; ++j) {
    const float scale = out.scales[j / spec.scale_weights];
    const int value = std::isnormal(scale) ? simd::Scalar::round(x[j] * (1 / scale)) : 0;
    out.values[j] = static_cast<int8_t>(value);
    out.starts[j / spec.chain_weights] -= spec.offset * value;
    if (spec.sum_weights == 0) continue;
    out.sums[j / spec.sum_weights] += scale * static_cast<float>(value);
  }
}

int32_t dot(const uint8_t* values, const int8_t* x, int count) {
  int32_t sum = 0;
  for (int j = 0; j < count; ++j) sum += values[j] * x[j];
  return sum;
}

// Level + shift + offset, as an unpacker yields it.
std::array<uint8_t, kSpanWeights> values_of(const Levels& levels, const Terms& terms) {
  std::array<uint8_t, kSpanWeights> values = terms.codes;
  for (uint8_t& value : values) value *= levels.layout.level_step;
  if (levels.layout.has_codewords()) {
    std::array<int8_t, kSpanWeights> decoded{};
    decode_codewords(levels.coding, terms, decoded);
    for (int j = 0; j < kSpanWeights; ++j)
      values[j] = static_cast<uint8_t>(decoded[j] + levels.offset);
  }
  for (int j = 0; levels.layout.has_table && j < kSpanWeights; ++j) {
    values[j] = static_cast<uint8_t>(levels.table[terms.codes[j]] +
                                     levels.shift * terms.shifted[j / levels.layout.group_weights]);
  }
  return values;
}

int zero_less_offset(const Levels& levels, const Terms& terms, int group) {
  return levels.float_groups.has_zeros ? terms.zeros[group] - levels.offset : 0;
}

void multiply_direct(const Block& block, int64_t first, const ActivationSpan* x, int tokens,
                     float* sums, const Lookahead& /*lookahead*/) {
  const Levels& levels = *block.levels;
  const Coding& coding = levels.coding;
  const int size = coding.group_weights();
  for (int row = block.first_row; row < block.end_row; ++row) {
    const Terms terms = unpack_span(block, row, first);
    const auto values = values_of(levels, terms);
    for (int g = 0, j = 0; j < span_weights(block.columns, first); ++g, j += size) {
      const float scale = terms.scale * coding.group_scale(terms, g) / levels.table_scale;
      const int place = g >> levels.float_groups.slice_bits;
      const float zero = scale * static_cast<float>(zero_less_offset(levels, terms, g));
      // Groups that share a minimum take it off once.
      const float minimum =
          g == place << levels.float_groups.slice_bits ? coding.minimum(terms, g) + zero : 0;
      for (int t = 0; t < tokens; ++t) {
        const auto product =
            static_cast<float>(x[t].starts[g] + dot(&values[j], &x[t].values[j], size));
        sums[t * kBlockRows + row] +=
            product * scale * x[t].scales[j / kSliceWeights] - minimum * x[t].sums[place];
      }
    }
  }
}

void copy_groups(const Block& block, int64_t first, Tile& tile) {
  const Levels& levels = *block.levels;
  for (int row = 0; row < kBlockRows; ++row) {
    const Terms terms = unpack_span(block, row, first);
    const auto values = values_of(levels, terms);
    for (int j = 0; j < span_weights(block.columns, first); ++j) {
      const int g = j / kSliceWeights;
      tile.scales[j / group_piece_weights(levels.coding)][row] = terms.float_scales[g];
      tile.values[j / kStepWeights][row * kStepWeights + j % kStepWeights] =
          static_cast<uint8_t>(values[j] - zero_less_offset(levels, terms, g));
    }
  }
}

std::array<float, kSpanWeights> decode_span(const Block& block, int row, int64_t first) {
  std::array<float, kSpanWeights> weights{};
  decode_terms(block.levels->coding, unpack_span(block, row, first),
               std::span(weights).first(span_weights(block.columns, first)));
  return weights;
}

void fold(const Block& block, int64_t first, Tile& tile) {
  for (int row = 0; row < kBlockRows; ++row) {
    const auto weights = decode_span(block, row, first);
    float scale = 0;
    for (const float weight : weights) scale = std::max(scale, std::fabs(weight) / 127);
    if (block.levels->layout.has_power_scales() && scale > 0)
      scale = std::ldexp(1.0F, std::ilogb(scale) + 1);
    tile.scales[0][row] = scale;
    for (int j = 0; j < kSpanWeights; ++j) {
      const int value = scale >= 0x1p-140F ? simd::Scalar::round(weights[j] / scale) : 0;
      tile.values[j / kStepWeights][row * kStepWeights + j % kStepWeights] =
          static_cast<uint8_t>(value + kTileOffset);
    }
  }
}

void fold_exactly(const Block& block, int64_t first, Tile& tile) {
  const Coding& coding = block.levels->coding;
  for (int row = 0; row < kBlockRows; ++row) {
    const Terms terms = unpack_span(block, row, first);
    tile.scales[0][row] = -terms.scale;
    for (int j = 0; j < kSpanWeights; ++j) {
      const int g = j / coding.group_weights();
      tile.values[j / kStepWeights][row * kStepWeights + j % kStepWeights] = static_cast<uint8_t>(
          kTileOffset -
          coding.level(terms.codes[j]) * coding.integer_scales().value(terms.scale_codes[g]));
    }
  }
}

void to_floats(const Block& block, int64_t first, float* out) {
  for (int row = 0; row < kBlockRows; ++row) {
    const auto weights = decode_span(block, row, first);
    for (int j = 0; j < span_weights(block.columns, first); ++j) {
      out[j * kBlockRows + row] = weights[j];
    }
  }
}

void step_to_floats(const Block& block, int64_t first, int step, float* out) {
  for (int row = 0; row < kBlockRows; ++row) {
    const auto weights = decode_span(block, row, first);
    for (int j = step * kStepWeights; j < (step + 1) * kStepWeights; ++j) {
      out[j * kBlockRows + row] = weights[j];
    }
  }
}

void multiply_tile(const TileProduct& product) {
  const Tile& tile = product.tile;
  const int size = product.spec.scale_weights;
  for (int row = 0; row < kBlockRows; ++row) {
    std::array<uint8_t, kSpanWeights> values;
    for (int j = 0; j < product.count; ++j) {
      values[j] = tile.values[j / kStepWeights][row * kStepWeights + j % kStepWeights];
    }
    for (int64_t t = 0; t < product.tokens; ++t) {
      const ActivationSpan& x = product.x[t];
      for (int j = 0, piece = 0; j < product.count; j += size, ++piece) {
        const int32_t total =
            x.starts[piece] + dot(&values[j], &x.values[j], std::min(size, product.count - j));
        product.sums[t * kBlockRows + row] +=
            static_cast<float>(total) * tile.scales[piece][row] * x.scales[piece];
      }
    }
  }
}

int64_t spin_multipliers(int64_t rounds) {
  std::array<uint8_t, kSpanWeights> values{};
  std::array<int8_t, kSpanWeights> x{};
  for (int64_t round = 0; round < rounds; ++round) {
    // Tells the compiler that the sum is used, and that the operands may have changed.
    asm volatile(""
                 :
                 : "r"(dot(values.data(), x.data(), kSpanWeights)), "r"(values.data()),
                   "r"(x.data())
                 : "memory");
  }
  return rounds * kSpanWeights;
}

void read_memory(const uint8_t* bytes, int64_t count) {
  for (int64_t i = 0; i < count; i += 64) asm volatile("" : : "r"(bytes[i]));
}

Unpackers unpackers(const PanelLayout& layout) {
  const auto fold_scales = layout.folds_exactly ? fold_exactly : fold;
  return {multiply_direct,
          64,
          0,
          nullptr,
          layout.has_uniform_groups() ? copy_groups : fold_scales,
          to_floats,
          step_to_floats};
}

}  // namespace

template <>
Kernels kernels_of<Isa::kScalar>() {
  return {.floats = Rows<simd::Scalar>::kKernels,
          .traits = {},
          .choose_scales = choose_scales,
          .quantize = quantize,
          .unpackers = unpackers,
          .multiply_tile = multiply_tile,
          .move_bits = nullptr,
          .packed = Packed<simd::Scalar, true>::kKernels,
          .exact_packed = Packed<simd::Scalar, false>::kKernels,
          .spin_multipliers = spin_multipliers,
          .spin_floats = spin_floats<simd::Scalar>,
          .read_memory = read_memory};
}

}  // namespace tileq::cpu
