#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/plan.h"
#include "base/arithmetic.h"
#include "quants/decode.h"
#include "quants/grouped.h"
#include "tests/backends/subject.h"
#include "tests/backends/sweeps.h"
#include "tests/support.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("matmul");

std::unique_ptr<Program> compile(const Tensor& matrix, Method method, int64_t tokens,
                                 int threads = 1) {
  Graph graph;
  graph.matmul({&matrix}, graph.input(matrix.columns()));
  return subject({.threads = threads, .method = method}).compile(graph, {tokens, 1, tokens});
}

std::vector<float> multiply(const Tensor& matrix, Method method, std::span<const float> x,
                            int threads = 1) {
  const int64_t tokens = std::ssize(x) / matrix.columns();
  const auto program = compile(matrix, method, tokens, threads);
  const auto result = program->run({.count = tokens, .rows = x});
  return {result.begin(), result.end()};
}

// Only the vector CPU kernels need many.
int tokens_for_a_tile() { return subject_has_vectors() ? 9 : 3; }

bool subject_splits_sums() { return subject_traits().split_sums; }

std::string label(const Format& format, Method method) {
  return concat(format.name, ' ', method_name(method));
}

// The largest weight that a span's scales allow.
double reach(const Tensor& matrix, int64_t row, int64_t first, int count) {
  const Format& format = *matrix.format;
  double largest = 0;
  if (!format.is_coded()) {
    const std::vector<float> weights = matrix.decode(row, 1);
    for (int j = 0; j < count; ++j)
      largest = std::max<double>(largest, std::fabs(weights[first + j]));
    return largest;
  }
  const Coding& coding = format.coding;
  const Terms terms = format.read_terms(matrix.read(row, 1).data(), first, count);
  for (int g = 0; g < count / coding.group_weights(); ++g) {
    const double level = coding.has<FloatScales>() && !coding.has_table()
                             ? coding.last_code() + 1
                             : coding.largest_level() / coding.get<RealLevels>().scale;
    largest =
        std::max<double>(largest, level * std::fabs(terms.scale * coding.group_scale(terms, g)) +
                                      std::fabs(coding.minimum(terms, g)));
  }
  return largest;
}

// What rounding can cost at worst. An activation is off by half a step, and a step is at most 1/127
// of its span's largest, or 1/31 under AVX2's guard. A folded weight is off by half of 1/127 of its
// span's reach. Making fp16 of a weight rounds twice, and of an activation once. A level of NF4 or
// FP4 is off by half of 1/120 as an int8, or of 1/60 on AVX2, and is rounded once more as fp16.
void check_within_bound(const Tensor& matrix, Method wanted, std::span<const float> x) {
  const Method method = method_used(*matrix.format, wanted);
  const int64_t columns = matrix.columns();
  const std::vector<float> w = matrix.decode(0, matrix.rows());
  const std::vector<float> result = multiply(matrix, method, x);
  const bool guarded = subject_splits_sums();
  const double x_error = method == Method::kFloat ? half_rounding() : 0.5 / (guarded ? 31 : 127);
  const bool real_levels = matrix.format->coding.has<RealLevels>();
  const double w_error = method == Method::kFloat
                             ? (real_levels ? 3 : 2) * half_rounding()
                             : (method == Method::kFolded ? 0.52 / 127 : 0) +
                                   (real_levels ? 0.5 / (guarded ? 60 : 120) : 0);
  std::vector<double> products(result.size());
  std::vector<double> bounds(result.size());
  for (int64_t first = 0; first < columns; first += kSpanWeights) {
    const int count = span_weights(columns, first);
    std::vector<double> w_steps(matrix.rows());
    for (int64_t row = 0; w_error != 0 && row < matrix.rows(); ++row)
      w_steps[row] = w_error * reach(matrix, row, first, count);
    for (int64_t token = 0, i = 0; token < std::ssize(x) / columns; ++token) {
      const auto activations = x.subspan(token * columns + first, count);
      const double x_step = x_error * std::fabs(std::ranges::max(
                                          activations, {}, [](float v) { return std::fabs(v); }));
      for (int64_t row = 0; row < matrix.rows(); ++row, ++i) {
        double product = 0;
        double bound = 0;
        for (int j = 0; j < count; ++j) {
          const double weight = w[row * columns + first + j];
          product += weight * activations[j];
          bound += (std::fabs(weight) + w_steps[row]) * (std::fabs(activations[j]) + x_step) -
                   std::fabs(weight * activations[j]) * (1 - 1e-5);
        }
        products[i] += product;
        bounds[i] += bound;
      }
    }
  }
  for (size_t i = 0; i < result.size(); ++i) {
    REQUIRE_MESSAGE(std::fabs(result[i] - products[i]) <= bounds[i] + 1e-30,
                    label(*matrix.format, method), ", output ", i);
  }
}

double error_limit(const Format& format, Method method) {
  if (method == Method::kFloat) return subject_device() ? 0.003 : 0.00001;
  if (format.coding.has<RealLevels>()) return 0.014;
  return method == Method::kDirect || format.is_grouped() ? 0.008 : folded_limit(format);
}

// Gaussian weights and activations, whose fp64 product serves every method and number of tokens.
class GaussianProduct {
 public:
  GaussianProduct(const Format& format, int64_t rows, int64_t columns, int64_t most_tokens)
      : matrix_(gaussian_matrix(format, rows, columns, 1)),
        most_tokens_(most_tokens),
        least_tokens_(ceil_div(kLeastOutputs, rows)),
        x_(gaussian(std::max(most_tokens, 2 * least_tokens_) * columns, 2)) {
    const std::vector<float> w = matrix_.decode(0, rows);
    for (size_t first = 0; first < x_.size(); first += columns) {
      for (const float* row = w.data(); row != w.data() + w.size(); row += columns)
        expected_.push_back(static_cast<float>(std::inner_product(
            row, row + columns, &x_[first], 0.0, std::plus(), std::multiplies<double>())));
    }
  }

  // Each count is run on further tokens, until there are enough outputs.
  void check(Method method, const std::vector<int64_t>& counts) const {
    const Format& format = *matrix_.format;
    if (method_used(format, method) != method) return;
    CAPTURE(label(format, method));
    const auto program = compile(matrix_, method, most_tokens_);
    for (const int64_t tokens : counts) {
      CAPTURE(tokens);
      std::vector<float> actual;
      for (int64_t done = 0; done < least_tokens_; done += tokens) {
        const auto x = std::span(x_).subspan(done * matrix_.columns(), tokens * matrix_.columns());
        const auto result = program->run({.count = tokens, .rows = x});
        actual.insert(actual.end(), result.begin(), result.end());
      }
      CHECK(relative_difference(actual, std::span(expected_).first(actual.size())) <=
            error_limit(format, method));
    }
  }

 private:
  static constexpr int64_t kLeastOutputs = 4096;

  Tensor matrix_;
  int64_t most_tokens_;
  int64_t least_tokens_;
  std::vector<float> x_;
  std::vector<float> expected_;
};

// The numbers of tokens that reach every kernel that is compiled for a layout.
std::vector<int64_t> count_for_each_kernel(Method method) {
  if (cpu_is_slowed()) return {4, 17};
  if (subject_has_vectors()) return {1, 2, 3, 4, 5, 6, 7, 8, 9, 17};
  if (method == Method::kDirect) return {2, 16, 17};
  return {16, 17};
}

TEST_CASE("every kernel meets its error bound against fp64") {
  for (const Format* format : swept(kernel_formats())) {
    const GaussianProduct product(*format, 256, 512, 17);
    for (const Method method : kMethods) product.check(method, count_for_each_kernel(method));
  }
}

// Formats share the code that counts tokens, so a few stand for all, or all take turns.
TEST_CASE("every number of tokens meets that bound" * doctest::skip(cpu_is_slowed())) {
  std::vector<int64_t> counts = {47, 64, 97, 200, 515};
  for (int64_t tokens = 1; tokens <= 33; ++tokens) counts.push_back(tokens);
  if (subject_repeats_another()) counts = {1, 2, 3, 16, 17, 47, 200};
  if (subject_is_spared()) counts = {1, 9, 25, 47, 97, 200};
  std::vector<const Format*> formats = {&format_named("IQ4_K")};
  for (const char* type : {"Q4_K", "GPTQ4_G128_Z", "F16"}) {
    if (subject_has_vectors()) formats.push_back(&format_named(type));
  }
  if (is_thorough()) formats = kernel_formats();
  size_t turn = 0;
  for (const Format* format : formats) {
    ++turn;
    std::vector<int64_t> own;
    for (size_t i = 0; i < counts.size(); ++i) {
      const bool takes_turns = is_thorough() && counts[i] > 9 && counts[i] != 17;
      if (!takes_turns || (i + turn) % 4 == 0) own.push_back(counts[i]);
    }
    const GaussianProduct product(*format, 64, 1024, std::ranges::max(own));
    for (const Method method : kMethods) product.check(method, own);
  }
}

// The matrix unit takes 32 tokens at a time, in two tiles of 16, and has shorter tiles for the
// rest.
TEST_CASE("the matrix unit and bf16 products meet their bounds for any last tokens and columns") {
  const cpu::KernelTraits traits = subject_traits();
  if (!traits.has_bfloat_dots) return;
  for (const auto& [type, columns] : {std::pair("BF16", 275),
                                      {"F16", 264},
                                      {"F8_E4M3", 291},
                                      {"Q8_0", 288},
                                      {"Q4_0", 288},
                                      {"Q4_K", 512},
                                      {"Q2_K", 256},
                                      {"GPTQ4_G64", 320},
                                      {"GPTQ4_G128_Z", 384}}) {
    const Tensor matrix = gaussian_matrix(format_named(type), 70, columns, 1);
    Graph graph;
    graph.matmul({&matrix}, graph.input(columns));
    const auto program = subject().compile(graph, {100, 1, 100});
    for (const int64_t tokens : {17, 32, 33, 49, 64, 80, 95}) {
      CAPTURE(concat(matrix.format->name, ", ", tokens, " tokens"));
      const cpu::Plan plan = cpu::choose_plan(*matrix.format, {default_isa()}, tokens);
      const double limit = plan.activations.bfloat_parts == 1
                               ? kBfloatLimit
                               : error_limit(*matrix.format, plan.method);
      CHECK(relative_error(*program, matrix, tokens) <= limit);
    }
  }
}

TEST_CASE("ragged shapes, with every bit of the format in use") {
  std::mt19937 engine(1);
  for (const Format* each : swept(kernel_formats())) {
    const Format& format = *each;
    for (const int64_t rows : {1, 7, 15, 17, 63, 65, 130}) {
      const int step = format.is_grouped() ? kSliceWeights : format.block_weights;
      const auto steps = static_cast<int64_t>(1 + engine() % (800 / step));
      const int64_t columns = rows == 7 && format.fits(576) ? 576 : steps * step;
      const auto tokens = static_cast<int64_t>(1 + engine() % 20);
      const Tensor matrix = random_bits(format, columns, rows, engine());
      for (const Method method : kMethods) {
        check_within_bound(matrix, method, gaussian(tokens * columns, engine()));
      }
    }
  }
}

TEST_CASE("rows of 576, at every batch from 1 to 33" * doctest::skip(cpu_is_slowed())) {
  for (const char* type : {"Q4_0", "Q5_0", "Q6_0", "Q8_0", "IQ4_NL", "F16"}) {
    const Tensor matrix = random_bits(format_named(type), 576, 7, 1);
    for (int64_t tokens = 1; tokens <= 33; tokens += subject_repeats_another() ? 8 : 1) {
      check_within_bound(matrix, Method::kDirect, gaussian(tokens * 576, tokens));
    }
  }
}

TEST_CASE("grouped matrices of any group size and row length, with columns in any order") {
  std::mt19937 engine(15);
  const int rounds = !subject_is_spared() ? 90 : subject_repeats_another() ? 18 : 36;
  for (int round = 0; round < rounds; ++round) {
    const auto alphabet = static_cast<Alphabet>(round % 6);
    const auto group = static_cast<int>(1 + engine() % (round % 5 == 0 ? 12 : 300));
    const Format& format =
        grouped_format({alphabet, round % 7 == 0 ? kWholeRow : group, Element::kFloat16,
                        alphabet < Alphabet::kNf4 && engine() % 2 == 0});
    const auto columns = static_cast<int64_t>(1 + engine() % 700);
    Tensor matrix = random_bits(format, round % 7 == 1 ? 384 : columns, 40, engine());
    if (engine() % 2 == 0) matrix = with_act_order(matrix);
    CAPTURE(concat(format.name, ", ", matrix.columns(), " columns"));
    const Method method = kMethods[round / 6 % 3];
    CHECK(relative_error(*compile(matrix, method, 19), matrix, 19) <=
          (method == Method::kFloat ? error_limit(format, method) : 0.014));
  }
}

TEST_CASE("activations that are huge, tiny or zero") {
  for (const Format* each : swept(kernel_formats())) {
    const Format& format = *each;
    const Tensor ones = encoded(format, 256, std::vector<float>(256, 1));
    const Tensor noise = random_bits(format, 512, 20, 2);
    for (const Method method : kMethods) {
      for (const int64_t tokens : {1, tokens_for_a_tile()}) {
        check_within_bound(ones, method, std::vector<float>(256 * tokens, 300));
        for (const float size : {0.0F, 1e-41F, 1e-30F, 1e25F}) {
          check_within_bound(noise, method, gaussian(512 * tokens, 3, size + 1e-44F));
        }
      }
      auto x = gaussian(1024, 4);
      std::fill_n(x.begin() + 64, 32, 3000);
      x[700] = 1e7;
      check_within_bound(noise, method, x);
      CHECK(multiply(noise, method, std::vector<float>(512, 0)) == std::vector<float>(20, 0));
    }
  }
}

// Gives a span the codeword whose levels have the highest sum, or else the lowest.
void fill_with_outermost_codeword(const Coding& coding, bool highest, Terms& terms) {
  std::vector<int> sums;
  for (int code = 0; code <= coding.last_code(); ++code) {
    std::array<int8_t, kOctetWeights> levels{};
    decode_codeword(coding, code, levels.data());
    sums.push_back(std::accumulate(levels.begin(), levels.end(), 0));
  }
  const auto outermost = highest || coding.has_signs() ? std::ranges::max_element(sums)
                                                       : std::ranges::min_element(sums);
  for (int i = 0; i < kSpanWeights / coding.code_weights(); ++i)
    terms.set_wide_code(i, static_cast<int>(outermost - sums.begin()));
  terms.signs.fill(highest ? 0 : 0xFF);
}

// Both operands are exact in int8 here, so a sum that saturated or wrapped would stand out.
TEST_CASE("integer sums are exact with the outermost codes and scales, at +127 and -127") {
  for (const Format* format : swept(unpacked_formats())) {
    const Coding& coding = format->coding;
    std::vector<uint8_t> bytes(4 * format->row_bytes(256));
    for (int row = 0; row < 4; ++row) {
      uint8_t* to = &bytes[row * format->row_bytes(256)];
      const float scale = row / 2 == 0 ? 1 : -1;
      const int code = row % 2 == 0 ? coding.last_code() : 0;
      if (format->is_grouped()) {
        GroupedRow terms(*format, 256);
        std::ranges::fill(terms.scales, scale);
        std::ranges::fill(terms.codes, code);
        std::ranges::fill(terms.zeros, coding.last_code() - code);
        terms.write(*format, to);
        continue;
      }
      Terms terms;
      terms.float_scales.fill(scale);
      terms.scale_codes.fill(row / 2 == 0 ? coding.integer_scales().count - 1 : 0);
      terms.codes.fill(code);
      if (coding.has_codewords()) fill_with_outermost_codeword(coding, row % 2 == 0, terms);
      terms.shifted.fill(row % 2 == 0 ? 1 : 0);
      format->write_terms(terms, 0, 256, to);
    }
    const Tensor matrix = tensor_in_memory("matrix", *format, {256, 4}, bytes);
    for (const float value : {127.0F, -127.0F}) {
      for (const int64_t tokens : {1, tokens_for_a_tile()}) {
        const std::vector<float> x(256 * tokens, value);
        CAPTURE(std::string(format->name));
        std::vector<float> expected(4 * tokens);
        for (int i = 0; i < 4 * tokens; ++i) {
          const std::vector<float> row = matrix.decode(i % 4, 1);
          expected[i] = static_cast<float>(std::accumulate(row.begin(), row.end(), 0.0) * value);
        }
        // NF4's outermost levels are rounded too.
        const auto real = coding.get<RealLevels>();
        const float table_scale = subject_splits_sums() ? real.narrow_scale : real.scale;
        for (float& each : expected) each *= std::round(table_scale) / table_scale;
        CHECK(relative_difference(multiply(matrix, Method::kDirect, x), expected) < 1e-6);
        check_within_bound(matrix, Method::kFolded, x);
      }
    }
  }
}

TEST_CASE("scales that are powers of two are right far beyond the range of fp16") {
  const Format& format = format_named("MXFP4");
  constexpr int64_t kRows = 225;  // Row r has the exponents r and r + 1, up to 2^97.
  auto bytes = random_bits(format, 64, kRows, 16).read(0, kRows);
  for (int64_t block = 0; block < 2 * kRows; ++block)
    bytes[block * format.block_bytes] = static_cast<uint8_t>((block + 1) / 2);
  const Tensor matrix = tensor_in_memory("matrix", format, {64, kRows}, bytes);
  const std::vector<float> weights = matrix.decode(0, kRows);
  constexpr float kActivation = 127 << 12;  // Exact in every kernel, as are the products.
  for (const int64_t tokens : {1, 4, 17}) {
    std::vector<float> x(tokens * 64);
    for (int64_t t = 0; t < tokens; ++t) x[t * 64 + (37 * t + 3) % 64] = kActivation;
    for (const Method method : kMethods) {
      const auto result = multiply(matrix, method, x);
      for (int64_t i = 0; i < tokens * kRows; ++i) {
        const float expected = weights[i % kRows * 64 + (37 * (i / kRows) + 3) % 64] * kActivation;
        REQUIRE_MESSAGE(
            std::fabs(result[i] - expected) <= 3 * half_rounding() * std::fabs(expected),
            label(format, method), ", row ", i % kRows);
      }
    }
  }
}

TEST_CASE("every scale that is an 8-bit float is right") {
  const Format& format = format_named("NVFP4");
  constexpr int64_t kRows = 127;
  auto bytes = random_bits(format, 64, kRows, 17).read(0, kRows);
  for (int64_t r = 0; r < kRows; ++r) {
    for (int64_t g = 0; g < 4; ++g)
      bytes[r * format.block_bytes + g] = static_cast<uint8_t>((r + 5 * g) % kRows);
  }
  const Tensor matrix = tensor_in_memory("matrix", format, {64, kRows}, bytes);
  for (const int64_t tokens : {1, 4, 17}) {
    for (const Method method : kMethods)
      check_within_bound(matrix, method, gaussian(tokens * 64, 18));
  }
}

TEST_CASE("every weight that is an 8-bit float is right") {
  const Tensor matrix = every_e4m3(254);
  const std::vector<float> weights = matrix.decode(0, 254);
  for (const int64_t tokens : {1, 5, 60}) {
    // Each token picks out one column.
    std::vector<float> x(tokens * 254);
    std::vector<float> expected;
    for (int64_t t = 0; t < tokens; ++t) {
      x[t * 254 + 253 - 4 * t] = 1;
      for (int64_t r = 0; r < 254; ++r) expected.push_back(weights[r * 254 + 253 - 4 * t]);
    }
    check_within_bound(matrix, Method::kFloat, x);
    // A GPU also scales the activations to fp16's range.
    if (!subject_device()) CHECK(multiply(matrix, Method::kFloat, x) == expected);
  }
}

TEST_CASE("an outlier does not round its neighbours away") {
  for (const Format* format : swept(unpacked_formats())) {
    auto weights = gaussian(int64_t{64} * 256, 5);
    const Tensor matrix = encoded(*format, 256, weights);
    auto x = gaussian(256, 6);
    x[9] = 0;
    const auto expected = multiply(matrix, Method::kFloat, x);
    for (const Method method : {Method::kDirect, Method::kFolded}) {
      CAPTURE(label(*format, method));
      for (const int64_t before : {0, 12, 41}) {
        std::vector<float> all(256 * (before + 2));
        std::ranges::copy(x, &all[256 * before]);
        all[256 * before + 9] = all[256 * (before + 1) + 9] = 1000;
        const auto results = multiply(matrix, method, all);
        std::vector<float> difference(64);
        for (int r = 0; r < 64; ++r)
          difference[r] = results[64 * before + r] - results[64 * (before + 1) + r];
        CHECK(relative_difference(difference, expected) < 0.03);
      }
    }
  }
}

TEST_CASE("the CPU's float method takes the largest floats, as weights and as activations") {
  if (subject_device()) return;
  constexpr float kLargest = std::numeric_limits<float>::max();
  for (const auto& [weight, activation] : {std::pair(kLargest, 0x1p-30F), {0x1p-30F, -kLargest}}) {
    const Tensor matrix = tensor_in_memory("matrix", {1, 1}, std::vector{weight});
    CHECK(multiply(matrix, Method::kFloat, std::vector{activation})[0] ==
          doctest::Approx(weight * activation));
  }
}

TEST_CASE("a NaN among the activations spoils its own token's results, and no others") {
  const Tensor matrix = random_bits(format_named("IQ4_K"), 256, 3, 7);
  for (const int64_t tokens : {2, 5, 11}) {
    auto x = gaussian(256 * tokens, 8);
    x[300] = NAN;
    for (const Method method : kMethods) {
      const auto result = multiply(matrix, method, x);
      for (int i = 0; i < 3 * tokens; ++i) CHECK(std::isfinite(result[i]) == (i / 3 != 1));
    }
  }
}

TEST_CASE("floats give a token the same bits in any batch, even where its sums are subnormal") {
  if (subject_device()) return;
  constexpr int64_t kColumns = 288;
  for (const char* type : {"F32", "F16", "BF16", "F8_E4M3"}) {
    CAPTURE(std::string(type));
    const Tensor matrix = random_bits(format_named(type), kColumns, 70, 11);
    // Weights are widened first for the whole batch, but not for a few tokens.
    auto x = gaussian(50 * kColumns, 12);
    for (float& value : std::span(x).first(kColumns)) value *= 1e-38F;
    const auto all = multiply(matrix, Method::kFloat, x);
    for (const int64_t tokens : {1, 3, 7}) {
      const auto few = multiply(matrix, Method::kFloat, std::span(x).first(tokens * kColumns));
      CHECK(std::ranges::equal(few, std::span(all).first(few.size())));
    }
  }
}

TEST_CASE("results are the same bits for any number of threads" * doctest::skip(cpu_is_slowed())) {
  std::vector<const char*> types = {"IQ4_K", "Q4_0", "Q4_K", "NF4", "F16"};
  std::vector<int> thread_counts = {2, 3, 8, 64};
  // Every instruction set deals out work alike, and on a device threads only pack the weights.
  if (subject_is_spared()) {
    types = {"IQ4_K"};
    thread_counts = {3};
  }
  for (const char* type : types) {
    for (const int64_t rows : {6, 7, 600}) {
      const Tensor matrix = random_bits(format_named(type), 512, rows, 9);
      auto x = gaussian(int64_t{512} * 140, 10);
      x[512 * 100 + 3] = 5000;
      for (const Method method : kMethods) {
        const auto expected = multiply(matrix, method, x);
        const auto few = std::span(x).first(int64_t{512} * 3);
        const auto expected_of_few = multiply(matrix, method, few);
        for (const int threads : thread_counts) {
          CHECK(multiply(matrix, method, x, threads) == expected);
          if (rows < 8) CHECK(multiply(matrix, method, few, threads) == expected_of_few);
        }
      }
    }
  }
}

TEST_CASE("matrices of different formats can follow one another on one input") {
  const auto x = gaussian(int64_t{256} * 20, 11);
  for (const Method method : kMethods) {
    for (const char* first : {"IQ4_K", "Q4_0", "Q4_K"}) {
      // Other weights could change which of the shared activations count as outliers.
      const Tensor before = encoded(format_named(first), 256, std::vector<float>(size_t{256} * 5));
      for (const Format* format : swept(unpacked_formats())) {
        const Tensor matrix = random_bits(*format, 256, 5, 13);
        Graph graph;
        const NodeId input = graph.input(256);
        graph.matmul({&before}, input);
        graph.matmul({&matrix}, input);
        const auto program = subject({.threads = 1, .method = method}).compile(graph, {20, 1, 20});
        CHECK(std::ranges::equal(program->run({.count = 20, .rows = x}),
                                 multiply(matrix, method, x)));
      }
    }
  }
}

TEST_CASE("weights that are not finite are refused when loaded") {
  for (const Format* each : swept(kernel_formats())) {
    const Format& format = *each;
    auto bytes = random_bits(format, 256, 3, 14).read(0, 3);
    std::fill(bytes.begin() + 2 * format.row_bytes(256), bytes.end(), 0xFF);
    const Tensor matrix = tensor_in_memory("bad", format, {256, 3}, bytes);
    check_refused("tensor bad: row 2", [&] { compile(matrix, Method::kDirect, 1); });
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
