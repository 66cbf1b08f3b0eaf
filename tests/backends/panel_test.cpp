#include <algorithm>
#include <cmath>
#include <random>

#include "backends/cpu/backend.h"
#include "backends/cpu/gram.h"
#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/matrix.h"
#include "backends/cpu/plan.h"
#include "ggml/gguf.h"
#include "tests/backends/subject.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("panel");

using namespace cpu;

KernelTraits traits() { return kernels_for(default_isa()).traits; }

int64_t ragged_columns(const Format& format) {
  return format.is_grouped() ? 2144 : format.fits(32) ? 608 : format.fits(128) ? 640 : 512;
}

// Its panels are those of the twin that has two bits for each code.
bool is_in_base_3(const Format& format) { return format.name == "TQ1_0"; }

TEST_CASE("repacking loses nothing, and adds at most 4%, or 10% to the densest formats") {
  for (const Format* each : kernel_formats()) {
    const Format& format = *each;
    CAPTURE(std::string(format.name));
    const Tensor tensor = random_bits(format, ragged_columns(format), 128, 1);
    const Matrix matrix(tensor, {.threads = 2});
    // A scale is repeated for each span, or for each slice if its group is no power of two.
    const bool repeats =
        format.is_grouped() && format.block_weights > format.coding.get<FloatScales>().weights;
    // Panels round scales up to nibbles or bytes, and hold the bits that parity leaves out.
    const bool is_dense =
        format.coding.has_codewords() || format.name == "IQ2_KS" || format.name == "IQ4_KSS";
    const Format& sized = is_in_base_3(format) ? format_named("TQ2_0") : format;
    CHECK(static_cast<double>(matrix.bytes()) <=
          (repeats    ? 1.09
           : is_dense ? 1.1
                      : 1.04) *
              static_cast<double>(tensor.rows() * sized.row_bytes(tensor.columns())));
    std::vector<float> row(tensor.columns());
    for (int64_t r = 0; r < tensor.rows(); ++r) {
      matrix.decode_row(r, row);
      REQUIRE(row == tensor.decode(r, 1));
    }
  }
}

TEST_CASE("unpackers give exactly the decoded weights") {
  for (const Format* format : unpacked_formats()) {
    CAPTURE(std::string(format->name));
    const Tensor tensor = random_bits(*format, ragged_columns(*format), kBlockRows, 2);
    const std::vector<float> expected = tensor.decode(0, kBlockRows);
    const Matrix matrix(tensor, {.threads = 1});
    const Unpackers unpackers =
        kernels_for(default_isa()).unpackers(PanelLayout::of(format->coding));
    std::vector<float> floats(tensor.columns() * kBlockRows);
    for (int64_t first = 0; first < tensor.columns(); first += kSpanWeights) {
      unpackers.to_floats(matrix.span(0, first, nullptr).block, first, &floats[first * kBlockRows]);
    }
    for (int64_t i = 0; i < std::ssize(expected); ++i) {
      REQUIRE(floats[i % tensor.columns() * kBlockRows + i / tensor.columns()] == expected[i]);
    }
  }
}

TEST_CASE("quantized activations stay within what 16-bit sums can hold") {
  std::mt19937 engine(3);
  const Kernels kernels = kernels_for(default_isa());
  for (const Method method : {Method::kDirect, Method::kFolded}) {
    const ActivationSpec spec =
        choose_plan(format_named("IQ4_K"), {.isa = default_isa(), .forced = method}, 1).activations;
    for (int trial = 0; trial < 200; ++trial) {
      // Values of one sign and nearly one size are the hardest.
      auto x = gaussian(kSpanWeights, engine(), trial % 2 == 0 ? 1 : 0.02F);
      for (float& value : x) value += static_cast<float>(trial % 3 - 1);
      ActivationSpan span{};
      kernels.choose_scales(spec, x.data(), kSpanWeights, span);
      kernels.quantize(spec, x.data(), kSpanWeights, span);
      std::vector<int> halves(2 * kSpanWeights / spec.chain_weights);
      for (int j = 0; j < kSpanWeights; ++j) {
        const float scale = span.scales[j / spec.scale_weights];
        REQUIRE(span.values[j] >= -127);
        REQUIRE(std::fabs(scale * static_cast<float>(span.values[j]) - x[j]) <= 0.5001F * scale);
        if (spec.guarded) REQUIRE(255 * std::abs(span.values[j] + span.values[j ^ 1]) <= 32767);
        halves[j / spec.chain_weights * 2 + j / 2 % 2] += std::abs(span.values[j]);
      }
      if (spec.guarded) REQUIRE(128 * std::ranges::max(halves) <= 32767);
    }
  }
}

TEST_CASE("a copied tile holds the decoded weights, and so does Q3_K's folded one") {
  for (const Format* format : unpacked_formats()) {
    CAPTURE(std::string(format->name));
    const bool folds = format->name == "Q3_K" && traits().is_vector;
    const Method method = folds ? Method::kFolded : Method::kDirect;
    // Every activation is 0 or 1, so none is rounded. Real levels are.
    if (format->coding.has<RealLevels>()) continue;
    const Tensor tensor = random_bits(*format, kSpanWeights, kBlockRows, 4);
    Graph graph;
    graph.matmul({&tensor}, graph.input(kSpanWeights));
    std::vector<float> identity(size_t{kSpanWeights} * kSpanWeights);
    for (size_t j = 0; j < kSpanWeights; ++j) identity[j * kSpanWeights + j] = 1;
    const auto program =
        make_backend({.method = method})->compile(graph, {kSpanWeights, 1, kSpanWeights});
    const auto columns = program->run({.count = kSpanWeights, .rows = identity});
    std::vector<float> weights(columns.size());
    for (size_t i = 0; i < weights.size(); ++i) {
      weights[i] = columns[i % kSpanWeights * kBlockRows + i / kSpanWeights];
    }
    CHECK(relative_difference(weights, tensor.decode(0, kBlockRows)) < 1e-6);
  }
}

TEST_CASE("a matrix left in its file gives the same bits, and takes no memory") {
  const Folder folder;
  for (const Format* format : kernel_formats()) {
    CAPTURE(std::string(format->name));
    if (format->gguf_id >= kInnerIds && !format->is_grouped()) continue;  // No file holds them.
    ModelData source;
    source.add(random_bits(*format, ragged_columns(*format), 135, 5));
    write_gguf(source, folder / "matrix.gguf");
    const auto compile = [&](bool repack) {
      const ModelData data = read_gguf(folder / "matrix.gguf");
      const Tensor& matrix = data.tensors().front();
      Graph graph;
      const NodeId x =
          format->is_grouped() ? graph.input(matrix.columns()) : graph.embed({&matrix});
      graph.matmul({&matrix}, x);
      return make_backend({.repack = repack})->compile(graph, {140, 1, 140});
    };
    const auto repacked = compile(true);
    const auto mapped = compile(false);
    CHECK(mapped->memory().weights == 0);
    for (const int64_t count : {1, cpu_is_slowed() ? 13 : 140}) {
      const auto rows = gaussian(format->is_grouped() ? count * ragged_columns(*format) : 0, 6);
      std::vector<int32_t> tokens(count);
      for (int t = 0; t < count; ++t) tokens[t] = 134 - t % 135;
      const Batch batch{.count = count, .tokens = tokens, .rows = rows};
      CHECK(std::ranges::equal(mapped->run(batch), repacked->run(batch)));
    }
  }
}

TEST_CASE(
    "every format without codewords or base 3 is packed by moving bits, from within its span") {
  for (const Format* format : coded_formats()) {
    for (const int count : {format->block_weights, kSpanWeights}) {
      CAPTURE(concat(format->name, ", ", count));
      const BitMoves* moves = find_bit_moves(*format, count);
      REQUIRE((moves == nullptr) == (format->coding.has_codewords() || is_in_base_3(*format)));
      if (moves == nullptr) continue;
      std::vector<int32_t> starts = moves->words.windows;
      starts.insert(starts.end(), moves->bytes.windows.begin(), moves->bytes.windows.end());
      for (const BitMoves::Quad& quad : moves->quads)
        starts.insert(starts.end(), {quad.low.from, quad.high.from});
      CHECK(std::ranges::min(starts) >= 0);
      CHECK(std::ranges::max(starts) + BitMoves::kWindowBytes <=
            format->row_bytes(count) - format->row_header_bytes());
    }
  }
}

TEST_CASE("a matrix that is packed that way loses nothing, and is refused for one bad block") {
  constexpr int64_t kRows = 256;
  for (const Format* format : coded_formats()) {
    if (format->coding.has_codewords()) continue;
    CAPTURE(std::string(format->name));
    const Tensor tensor = random_bits(*format, ragged_columns(*format), kRows, 8);
    const Matrix matrix(tensor, {.threads = 1});
    std::vector<float> row(tensor.columns());
    for (int64_t r = 0; r < kRows; r += 3) {
      matrix.decode_row(r, row);
      REQUIRE(row == tensor.decode(r, 1));
    }
    auto bytes = tensor.read(0, kRows);
    const int64_t at =
        format->row_header_bytes() > 0 ? 0 : tensor.row_bytes() - format->block_bytes;
    std::fill_n(&bytes[121 * tensor.row_bytes() + at], format->block_bytes, 0xFF);
    check_refused("row 121", [&] {
      Matrix(tensor_in_memory("bad", *format, tensor.shape, bytes), {.threads = 1});
    });
  }
}

TEST_CASE("a matrix left in its file is still checked") {
  const Folder folder;
  const Format& format = format_named("IQ4_K");
  ModelData source;
  source.add(random_bits(format, 256, 2, 7));
  write_gguf(source, folder / "matrix.gguf");
  const auto second_row = source.tensors().front().read(1, 1);
  const std::string row(second_row.begin(), second_row.end());
  edit_file(folder / "matrix.gguf", row, std::string(row.size(), '\xFF'));
  const ModelData data = read_gguf(folder / "matrix.gguf");
  check_refused("row 1", [&] { Matrix(data.tensors().front(), {.threads = 1, .repack = false}); });
}

TEST_CASE("the plan folds for many tokens, for the formats that bear it") {
  const auto plan = [](const char* type, int64_t tokens, Precision precision = Precision::kFast) {
    return choose_plan(format_named(type), {default_isa(), precision}, tokens);
  };
  CHECK(plan("IQ4_K", 1).method == Method::kDirect);
  CHECK(plan("IQ4_K", 512, Precision::kExact).method == Method::kFloat);
  for (const char* type : {"IQ4_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_NL"})
    CHECK(plan(type, 512).method == Method::kFolded);
  for (const char* type : {"Q4_0", "Q4_K", "MXFP4", "GPTQ4_G128"})
    CHECK((plan(type, 512).method == Method::kFolded) == !traits().split_sums);
  CHECK((plan("GPTQ4_G32_Z", 512).method == Method::kFolded) ==
        !(traits().split_sums || traits().has_matrix_unit));
  for (const char* type : {"Q8_0", "GPTQ4_G32", "GPTQ8_G32_Z"})
    CHECK(plan(type, 512).name() == (traits().has_matrix_unit ? "bf16" : "direct"));
  CHECK(choose_plan(format_named("IQ4_K"), {.isa = default_isa(), .sensitive = true}, 512).method !=
        Method::kFolded);
  CHECK(choose_plan(format_named("Q6_K"), {.isa = default_isa(), .sensitive = true}, 512)
            .weight_parts != 1);
  CHECK(plan("Q4_0", 8).kernel == cpu::Kernel::kRegisters);
  CHECK((plan("Q4_0", 9).kernel == cpu::Kernel::kTile) == traits().is_vector);
  CHECK(plan("IQ4_K", 16).kernel == cpu::Kernel::kTile);
  CHECK((plan("IQ4_K", 17).kernel == cpu::Kernel::kMatrixUnit) == traits().has_matrix_unit);
  CHECK(plan("BF16", 1).kernel == cpu::Kernel::kFloats);
  CHECK(plan("BF16", 512).activations.bfloat_parts == (traits().has_bfloat_dots ? 1 : 0));
  CHECK(plan("BF16", 512, Precision::kExact).activations.bfloat_parts ==
        (traits().has_matrix_unit ? 2 : 0));
}

TEST_CASE("a fast Gram matrix keeps each column's digits, however large the others are") {
  constexpr int64_t kWidth = 160;
  std::vector<float> x = gaussian(300 * kWidth, 1);
  for (int64_t i = 0; i < std::ssize(x); ++i) x[i] *= std::pow(10.0F, i % kWidth % 13 - 6);
  GramMatrix exact(kWidth);
  GramMatrix fast(kWidth, default_isa(), Precision::kFast);
  exact.add(x, 1);
  fast.add(x, 3);
  float worst = 0;
  for (int64_t i = 0; i < kWidth; ++i) {
    for (int64_t j = 0; j <= i; ++j) {
      worst = std::max(worst, std::fabs(fast.at(i, j) - exact.at(i, j)) /
                                  std::sqrt(exact.at(i, i) * exact.at(j, j)));
    }
  }
  // Each of 128 values is off by at most half a part in 32,000 of their length.
  CHECK(worst < std::sqrt(128.0F) / 32000);
}

#ifdef _WIN32  // MinGW's std::fma is not exact. Any CPU that has vector kernels has the
               // instruction.
[[gnu::target("fma")]] float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#else
float fused(float a, float b, float c) { return std::fma(a, b, c); }
#endif

TEST_CASE("a Gram matrix sums 128 rows at a time, in order, on any number of threads") {
  const bool is_fused = traits().is_vector;
  for (const int64_t width : {1, 32, 160}) {
    GramMatrix gram(width);
    std::vector<float> expected(width * width);
    for (const int count : {0, 1, 130, 300}) {
      const std::vector<float> x = gaussian(count * width, count);
      gram.add(x, 1 + count % 7);
      for (int64_t at = 0; at < width * width; ++at) {
        for (int first = 0; first < count; first += 128) {
          float sum = 0;
          for (int r = first; r < std::min(count, first + 128); ++r) {
            const float a = x[r * width + at / width];
            const float b = x[r * width + at % width];
            sum = is_fused ? fused(a, b, sum) : a * b + sum;
          }
          expected[at] += sum;
        }
        REQUIRE(gram.at(at / width, at % width) == expected[at]);
      }
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
