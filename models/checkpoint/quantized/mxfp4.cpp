// MXFP4, as gpt-oss has it. For N rows of G groups, `blocks` is [N, G, 16], with neighbouring
// weights in one byte, and `scales` is [N, G]. GGUF has the same fields in another order.
#include "quants/formats/mxfp4.h"
#include "models/checkpoint/quantized/module_parts.h"

namespace tileq {
namespace {

using Block = formats::Mxfp4::Block;
constexpr int64_t kCodeBytes = sizeof(Block::codes);

Block repacked(uint8_t exponent, const uint8_t* pairs) {
  Block block{exponent, {}};
  for (int64_t i = 0; i < kCodeBytes / 2; ++i) {
    const uint8_t early = pairs[i];
    const uint8_t late = pairs[i + kCodeBytes / 2];
    block.codes[2 * i] = static_cast<uint8_t>((early & 15) | late << 4);
    block.codes[2 * i + 1] = static_cast<uint8_t>(early >> 4 | (late & 0xF0));
  }
  return block;
}

}  // namespace

Tensor import_mxfp4(ModuleParts& parts, const QuantizationConfig& /*config*/) {
  const Part codes = parts.take("blocks").expect_shape({-1, -1, kCodeBytes});
  const int64_t groups = codes.shape[1];
  const Part scales = parts.take("scales").expect_shape({codes.shape[0], groups});
  if (scales.dtype != "U8" && scales.dtype != "F8_E8M0")
    scales.refuse("its type is ", scales.dtype, ", but MXFP4's scales are U8");
  const auto read = [=](int64_t first, int64_t count, uint8_t* out) {
    const auto exponents = scales.take(first * groups, count * groups);
    const auto pairs = codes.take(first * groups * kCodeBytes, count * groups * kCodeBytes);
    for (size_t g = 0; g < exponents.size(); ++g)
      store_as(out + g * sizeof(Block), repacked(exponents[g], &pairs[g * kCodeBytes]));
  };
  Tensor tensor = parts.tensor(format_named("MXFP4"), groups * kSliceWeights, codes.shape[0], read);
  tensor.published_as = "MXFP4";
  return tensor;
}

}  // namespace tileq
