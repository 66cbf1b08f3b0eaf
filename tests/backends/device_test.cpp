// What only the CUDA backend has, on whichever device is the subject.
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/matrix.h"
#include "backends/cuda/plan.h"
#include "base/arithmetic.h"
#include "base/half.h"
#include "ggml/split_backend.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/json_file.h"
#include "models/context.h"
#include "pipeline/quantize/quantize.h"
#include "tests/backends/subject.h"
#include "tests/support.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("device");

TEST_CASE("every architecture gives transformers' logits, for prompts and token by token") {
  for (const std::string& name : kCheckpoints) {
    CAPTURE(name);
    const fs::path path = data_path("checkpoints") / name;
    const Json expected = read_json(path / "expected.json");
    const auto tokens = expected["tokens"].get<std::vector<int32_t>>();
    for (const int64_t batch : {1, 512}) {
      CHECK(relative_difference(
                logits_of(open_model(path, Need::kWeights), subject(), tokens, 6, batch),
                expected["logits"].get<std::vector<float>>()) < 0.003);
    }
  }
}

TEST_CASE("a quantized model gives the CPU's logits, on the device and split with the CPU") {
  const auto tokens = some_tokens();
  for (const char* type : {"IQ4_K", "Q4_0"}) {
    CAPTURE(std::string(type));
    const Quantization quantized(small_llama(), {preset_named(type)}, {.effort = 0});
    const ModelData& data = quantized.result();
    const cpu::Options exact{.precision = Precision::kExact};
    const auto expected = logits_of(data, *cpu::make_backend(exact), tokens, 8, 64);
    const auto split = split_backend(cpu::make_backend(exact), 1,
                                     cuda::make_backend(subject_device(), {Precision::kExact}));
    CHECK(relative_difference(logits_of(data, *split, tokens, 8, 64), expected) < 0.003);
    CHECK(relative_difference(
              logits_of(data, subject({.precision = Precision::kExact}), tokens, 8, 64), expected) <
          0.003);
    // Each of the 15 matmuls adds an independent error of up to 1.2%.
    for (const int64_t batch : {1, 13, 64}) {
      CHECK(relative_difference(logits_of(data, subject(), tokens, 8, batch), expected) <
            0.012 * std::sqrt(15));
    }
  }
}

TEST_CASE("one token replays a recording, and matrices with the same input quantize it once") {
  const Quantization quantized(small_llama(), {preset_named("IQ4_K")}, {.effort = 0});
  Context single(quantized.result(), subject(), {1, 1, 32});
  single.evaluate(std::vector<int32_t>{5, 6, 7}, 0, 3);
  // Two layers of 7 matrices with 4 inputs, and the output.
  for (const char* part : {"in 3 runs, of which 3 replayed", "gemv 27", "attend 6"})
    check_contains(single.activity(), part);
  Context together(quantized.result(), subject(), {20, 20, 32});
  together.evaluate(std::vector<int32_t>(20, 5), 0, 20);
  check_contains(together.activity(), "quantize 9");
}

TEST_CASE("however the work is split, every sum is whole, with its row scale and bias once") {
  std::mt19937 engine(1);
  const std::vector<const Format*> formats = unpacked_formats();
  for (int round = 0; round < 60; ++round) {
    const Format& format =
        round % 4 == 0 ? format_named("IQ4_KS") : *formats[engine() % formats.size()];
    const auto rows = static_cast<int64_t>(1 + engine() % (round % 2 == 0 ? 700 : 90));
    const auto columns = static_cast<int64_t>(256 * (1 + engine() % (round % 2 == 0 ? 4 : 20)));
    const auto tokens = static_cast<int64_t>(1 + engine() % (round % 3 == 0 ? 150 : 18));
    const Method method = kMethods[round % 5 % 3];
    CAPTURE(concat(format.name, ' ', method_name(method), ' ', rows, 'x', columns, ", ", tokens));
    const Tensor matrix = random_bits(format, columns, rows, engine());
    auto x = gaussian(tokens * columns, engine());
    x[engine() % x.size()] = 300;
    const auto product = [&](const Backend& backend, const Tensor* bias) {
      Graph graph;
      graph.matmul({&matrix, bias}, graph.input(columns));
      const auto program = backend.compile(graph, {150, 1, 150});
      const auto result = program->run({.count = tokens, .rows = x});
      return std::vector<float>(result.begin(), result.end());
    };
    const auto exact = cpu::make_backend({.precision = Precision::kExact});
    const std::vector<float> plain = product(*exact, nullptr);
    const double square = std::inner_product(plain.begin(), plain.end(), plain.begin(), 0.0);
    const auto size = static_cast<float>(std::sqrt(square / static_cast<double>(plain.size())));
    const Tensor bias = tensor_in_memory("bias", {rows}, gaussian(rows, engine(), size));
    CHECK(relative_difference(product(subject({.method = method}), &bias), product(*exact, &bias)) <
          0.012);
  }
}

TEST_CASE("tiles give back every weight to the bit, even from a short last span") {
  std::vector<int32_t> rows(37);
  std::iota(rows.begin(), rows.end(), 0);
  for (const Format* format : unpacked_formats()) {
    if (format->is_grouped()) continue;
    CAPTURE(std::string(format->name));
    const Tensor table = random_bits(*format, format->fits(416) ? 416 : 512, 37, 3);
    Graph graph;
    graph.embed({&table});
    const auto program = subject().compile(graph, {37, 1, 37});
    CHECK(std::ranges::equal(program->run({.count = 37, .tokens = rows}), table.decode(0, 37)));
  }
}

TEST_CASE("the self-check accepts every format of codewords") {
  for (const Format* format : unpacked_formats()) {
    if (!format->coding.has_codewords()) continue;
    CHECK_NOTHROW(cuda::check_against_cpu(subject_device(), *format, cuda::Use::kExperts, {}));
  }
}

TEST_CASE("scratch memory suffices for every smaller batch, whichever kernel it takes") {
  const Tensor matrix = gaussian_matrix(format_named("IQ4_K"), 64, 4096, 1);
  Graph graph;
  graph.matmul({&matrix}, graph.input(4096));
  const auto program = subject().compile(graph, {17, 1, 17});
  for (const int64_t tokens : {2, 16, 17}) CHECK(relative_error(*program, matrix, tokens) < 0.012);
}

TEST_CASE("the last row of a matrix of over 4 GiB and 2^31 weights is right" *
          doctest::test_suite("large")) {
  constexpr int64_t kColumns = 4096;
  constexpr int64_t kRows = (1 << 19) + 1;
  const Tensor table{"table",
                     &format_named("F16"),
                     {kColumns, kRows},
                     [](int64_t first, int64_t count, uint8_t* out) {
                       std::memset(out, 0, 2 * count * kColumns);
                       if (first + count == kRows)
                         store_as(out + 2 * count * kColumns - 2, to_half(5));
                     }};
  Graph graph;
  graph.matmul({&table}, graph.embed({&table}));
  const auto program = subject().compile(graph, {});
  const std::vector<int32_t> last = {kRows - 1};
  const auto result = program->run({.count = 1, .tokens = last});
  CHECK(result.back() == 25);
  CHECK(result.front() == 0);
}

TEST_CASE("the baseline's dequantized matrix is the decoded one") {
  cuda::Device& device = *subject_device();
  for (const Format* format : unpacked_formats()) {
    CAPTURE(std::string(format->name));
    const int64_t columns = format->fits(608) ? 608 : 768;
    const int64_t pitch = round_up(columns, cuda::kTileColumns);
    const Tensor tensor = random_bits(*format, columns, 37, 2);
    cuda::Matrix matrix(tensor);
    matrix.upload(device, 1);
    std::vector<Half> halves(37 * pitch);
    const cuda::Allocation out = device.allocate(2 * std::ssize(halves));
    device.launch(device.kernels().dequantize, cuda::plan_dequantize(matrix.view()),
                  {matrix.view(), reinterpret_cast<uint16_t*>(out.get())});
    device.download(halves.data(), out.get(), 2 * std::ssize(halves));
    device.finish();
    std::vector<float> values;
    for (int64_t i = 0; i < 37 * columns; ++i) {
      values.push_back(to_float(halves[i / columns * pitch + i % columns]));
    }
    CHECK(relative_difference(values, tensor.decode(0, 37)) < 2 * half_rounding());
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
