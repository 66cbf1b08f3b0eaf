#include "quants/interleaved.h"

#include <cmath>

#include "ggml/bundles.h"
#include "ggml/gguf.h"
#include "quants/engine.h"
#include "quants/foreign.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("formats");

std::vector<uint8_t> bytes_of(const Tensor& tensor) { return tensor.read(0, tensor.rows()); }
std::vector<float> values_of(const Tensor& tensor) { return tensor.decode(0, tensor.rows()); }

TEST_CASE("every interleaved format decodes to the golden values, and gives its bytes back") {
  const ModelData golden = read_gguf(data_path("more-formats.gguf"));
  REQUIRE(interleaved_formats().size() == 25);
  for (const Format& format : interleaved_formats()) {
    for (const char* kind : {".fitted", ".bits"}) {
      const Tensor& tensor = golden.tensor(concat(format.name, kind));
      CAPTURE(tensor.name);
      CHECK(tensor.format == &format);
      CHECK((values_of(tensor) == values_of(golden.tensor(tensor.name + ".decoded"))));
      CHECK((bytes_of(interleaved(deinterleaved(tensor), format)) == bytes_of(tensor)));
    }
  }
}

TEST_CASE("any range of rows is read alike, in either direction, whatever the last span") {
  for (const Format& format : interleaved_formats()) {
    CAPTURE(std::string(format.name));
    const int64_t columns = kSpanWeights + format.block_weights;
    const Tensor plain = random_bits(plain_rows(format), columns, 24, format.gguf_id);
    const Tensor mixed = interleaved(plain, format);
    const std::vector<uint8_t> all = bytes_of(mixed);
    const int64_t stride = plain.row_bytes();
    CHECK(std::ssize(all) == plain.bytes());
    CHECK((mixed.read(0, 24, 3) == all));
    for (const auto& [first, count] : {std::pair{0, 24}, {0, 1}, {3, 2}, {5, 8}, {8, 8}, {23, 1}}) {
      CHECK((deinterleaved(mixed).read(first, count) == plain.read(first, count)));
      CHECK(std::ranges::equal(mixed.read(first, count),
                               std::span(all).subspan(first * stride, count * stride)));
    }
  }
}

TEST_CASE("a scale that is not finite is found in its own row of a bundle") {
  for (const Format& format : interleaved_formats()) {
    CAPTURE(std::string(format.name));
    const Format& plain = plain_rows(format);
    std::vector<uint8_t> bytes = bytes_of(random_bits(plain, 256, 16, 1));
    Terms terms;
    terms.scale = terms.float_scales[3] = INFINITY;
    plain.write_terms(terms, 0, 256, &bytes[10 * plain.row_bytes(256)]);
    const Tensor mixed = interleaved(tensor_in_memory("m", plain, {256, 16}, bytes), format);
    CHECK(refusal([&] { mixed.check_finite(mixed.read(1, 9), 1); }) == "accepted");
    check_refused("row 10 holds", [&] { mixed.check_finite(mixed.read(9, 3), 9); });
  }
}

TEST_CASE("each matrix of a stack must be whole bundles to be decoded") {
  const Tensor stack = tensor_in_memory("stack", format_named("Q8_0_R8"), {32, 4, 2},
                                        std::vector<uint8_t>(size_t{8} * 34));
  check_refused("stack has 4 rows in each matrix, but Q8_0_R8 needs a multiple of 8",
                [&] { stack.decode(0, 8); });
}

TEST_CASE("an interleaved format is found, and gives way to its plain one") {
  for (const Format& format : interleaved_formats()) {
    CAPTURE(std::string(format.name));
    CHECK(find_format(format.gguf_id) == &format);
    CHECK(find_format(format.name) == &format);
    CHECK(find_foreign_format(format.gguf_id) == nullptr);
    CHECK(format.name == concat(format.fallback, "_R", bundle_rows(format)));
    CHECK(interleaved_twin(plain_rows(format)) == &format);
    CHECK(format.interleaving->has_twin() == !format.name.starts_with("IQ1_"));
    CHECK(&nearest_in_llama_cpp(format) == &nearest_in_llama_cpp(format_named(format.fallback)));
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
