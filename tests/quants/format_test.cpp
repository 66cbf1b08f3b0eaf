#include <algorithm>
#include <cmath>

#include "ggml/gguf.h"
#include "quants/decode.h"
#include "quants/e4m3.h"
#include "quants/encode.h"
#include "quants/engine.h"
#include "quants/search/codewords/book.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("formats");

const ModelData& file_with(const std::string& name) {
  static const ModelData file = read_gguf(data_path("formats.gguf"));
  static const ModelData more = read_gguf(data_path("more-formats.gguf"));
  return file.find(name) != nullptr ? file : more;
}

Tensor golden(const std::string& name) { return file_with(name).tensor(name); }

std::vector<float> whole(const Tensor& tensor) { return tensor.decode(0, tensor.rows()); }

template <class... Parts>
constexpr bool kIsCoding = std::is_constructible_v<Coding, Codes, Parts...>;

static_assert(kIsCoding<LevelTable, RowScales, GroupShift>);
static_assert(kIsCoding<UniformLevels, SpanScales, IntegerMinimums>);
static_assert(!kIsCoding<UniformLevels, RowScales, IntegerMinimums>);
static_assert(!kIsCoding<UniformLevels, SpanScales, HalfMinimums>);
static_assert(!kIsCoding<LevelTable, HalfScales, GroupShift>);
static_assert(!kIsCoding<RealLevels, FloatScales, ZeroPoints>);
static_assert(!kIsCoding<RealLevels, SpanScales>);

TEST_CASE("every format decodes to the golden values") {
  for (const Format* format : coded_formats()) {
    for (const char* kind : {".fitted", ".bits"}) {
      const Tensor tensor = golden(concat(format->name, kind));
      CAPTURE(tensor.name);
      CHECK(tensor.format == format);
      const std::vector<float> expected = whole(golden(tensor.name + ".decoded"));
      // A further factor that is no power of two makes the order of multiplying matter.
      if (format->coding.has<Trellis>() && format->coding.integer_scales().unit != 1) {
        CHECK(relative_difference(whole(tensor), expected) < 1e-7);
      } else {
        CHECK(whole(tensor) == expected);
      }
    }
  }
}

TEST_CASE("writing the terms that were read gives the golden bytes back") {
  for (const Format* format : coded_formats()) {
    const Tensor tensor = golden(concat(format->name, ".bits"));
    CAPTURE(tensor.name);
    for (int64_t r = 0; r < tensor.rows(); ++r) {
      const auto row = tensor.read(r, 1);
      std::vector<uint8_t> copy(row.size(), 0xA5);
      for (int64_t first = 0; first < tensor.columns(); first += kSpanWeights) {
        format->write_terms(format->read_terms(row.data(), first, kSpanWeights), first,
                            kSpanWeights, copy.data());
      }
      CHECK(copy == row);
    }
  }
}

TEST_CASE("MXFP4 decodes every exponent and code as the gguf package does") {
  const Tensor tensor = golden("MXFP4.exponents");
  CHECK(whole(tensor) == whole(golden("MXFP4.exponents.decoded")));
  for (int exponent = 0; exponent < 256; ++exponent) {
    const auto block = tensor.read(exponent, 1);
    REQUIRE(block[0] == exponent);
    std::vector<uint8_t> copy(block.size());
    tensor.format->write_terms(tensor.format->read_terms(block.data(), 0, 32), 0, 32, copy.data());
    CHECK(copy == block);
  }
}

TEST_CASE("every five ternary codes come back from TQ1_0's base 3") {
  const Format& format = format_named("TQ1_0");
  std::vector<uint8_t> block(format.block_bytes);
  for (int number = 0; number < 243; ++number) {
    Terms terms;
    for (int digit = 0, rest = number; digit < 5; ++digit, rest /= 3) {
      terms.codes[32 * digit + 7] = terms.codes[160 + 16 * digit] = rest % 3;
      if (digit < 4) terms.codes[243 + 4 * digit] = rest % 3;
    }
    format.write_terms(terms, 0, kSpanWeights, block.data());
    REQUIRE(format.read_terms(block.data(), 0, kSpanWeights).codes == terms.codes);
  }
}

TEST_CASE("a size becomes the nearest E4M3, with ties to even") {
  for (int bits = 0; bits < kLastE4m3; ++bits) {
    const float middle = (kE4m3[bits] + kE4m3[bits + 1]) / 2;
    CHECK(e4m3_of_size(-kE4m3[bits]) == bits);
    CHECK(e4m3_of_size(std::nextafter(middle, 0.0F)) == bits);
    CHECK(e4m3_of_size(middle) == bits + bits % 2);
    CHECK(e4m3_of_size(std::nextafter(middle, INFINITY)) == bits + 1);
  }
  CHECK(std::isnan(kE4m3[e4m3_of_size(465)]));
}

// By the standard's definition.
float e4m3_value(int code) {
  const int exponent = code / 8 % 16;
  const float fraction = static_cast<float>(code % 8) / 8;
  const float size =
      exponent == 0 ? std::ldexp(fraction, -6) : std::ldexp(1 + fraction, exponent - 7);
  return code < 128 ? size : -size;
}

TEST_CASE("F8_E4M3 decodes every code, and two of them are NaN") {
  const Format& format = format_named("F8_E4M3");
  for (int code = 0; code < 256; ++code) {
    CAPTURE(code);
    std::vector<uint8_t> row(70);
    row[code % 70] = static_cast<uint8_t>(code);
    std::vector<float> decoded(70);
    decode_row(format, row.data(), decoded);
    const float value = decoded[code % 70];
    const bool is_nan = code == 0x7F || code == 0xFF;
    CHECK(is_finite(format, row.data(), 70) != is_nan);
    CHECK(std::isnan(value) == is_nan);
    if (!is_nan) CHECK(std::bit_cast<uint32_t>(value) == std::bit_cast<uint32_t>(e4m3_value(code)));
  }
}

TEST_CASE("F8_E4M3 takes the nearest code, with ties to even, and refuses weights beyond 448") {
  const auto code_of = [](float weight) {
    return int{encoded(format_named("F8_E4M3"), 1, std::vector{weight}).read(0, 1)[0]};
  };
  for (int code = 0; code < 256; ++code) {
    CAPTURE(code);
    if (code % 128 < 127) CHECK(code_of(e4m3_value(code)) == code);
    if (code % 128 >= 126) continue;
    const float middle = (e4m3_value(code) + e4m3_value(code + 1)) / 2;
    CHECK(code_of(std::nextafter(middle, 0.0F)) == code);
    CHECK(code_of(middle) == code + code % 2);
    CHECK(code_of(std::nextafter(middle, 2 * middle)) == code + 1);
  }
  check_refused("F8_E4M3 reaches only 448", [&] { code_of(-449); });
}

TEST_CASE("F8_E4M3 stands in for no other type") {
  CHECK(nearest_in_llama_cpp(format_named("GPTQ8_G128")).name == "Q8_0");
  for (const Format* format : unpacked_formats())
    CHECK(nearest_in_llama_cpp(*format).name != "F8_E4M3");
}

TEST_CASE("our encoders leave no more error than the golden file's, or little more with a book") {
  for (const Format* format : coded_formats()) {
    CAPTURE(std::string(format->name));
    const Tensor fitted = golden(concat(format->name, ".fitted"));
    const ModelData& file = file_with(fitted.name);
    const std::vector<float> weights = whole(file.tensor("source"));
    const int64_t columns = fitted.columns();
    const bool is_weighted = file.find("importance") != nullptr;
    const std::vector<float> importance =
        is_weighted ? whole(file.tensor("importance")) : std::vector<float>(columns, 1);
    const auto cost = [&](const Tensor& quant) {
      const std::vector<float> decoded = whole(quant);
      double sum = 0;
      for (size_t i = 0; i < weights.size(); ++i)
        sum += importance[i % columns] * std::pow(decoded[i] - weights[i], 2);
      return sum;
    };
    std::vector<uint8_t> bytes(fitted.bytes());
    Encoder(*format, columns, {.importance = importance}).encode(weights, bytes.data());
    // At these widths the least squared error is not the aim: see docs/formats.md. A tenth more
    // would still be a fault.
    const double slack = is_weighted && search::needs_book(*format) ? 1.1 : 1;
    CHECK(cost(tensor_in_memory("ours", *format, fitted.shape, bytes)) <= slack * cost(fitted));
  }
}

TEST_CASE("names ignore case, and every fallback chain ends in a float type") {
  CHECK(format_named("q6_K").gguf_id == 14);
  check_refused("IQ4_K", [] { format_named("iq4k"); });
  for (const Format* format : coded_formats()) {
    for (int step = 0; step < 3 && format->is_coded(); ++step) {
      format = &format_named(format->fallback);
    }
    CHECK(format->name == "F16");
  }
}

TEST_CASE("a scale that is not finite is noticed") {
  for (const Format* format : coded_formats()) {
    for (const float bad : {NAN, INFINITY}) {
      auto row = random_bits(*format, 512, 1, 1).read(0, 1);
      CHECK(is_finite(*format, row.data(), 512));
      Terms terms;
      terms.scale = bad;
      terms.float_scales[format->block_weights > kSliceWeights ? 0 : 7] = bad;
      format->write_terms(terms, 256, 256, row.data());
      CHECK_FALSE(is_finite(*format, row.data(), 512));
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
