#include <cmath>

#include "base/half.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("base");

TEST_CASE("halves have the values that IEEE 754 gives them") {
  CHECK(to_float(Half{0x3C00}) == 1);
  CHECK(to_float(Half{0xC500}) == -5);
  CHECK(to_float(Half{0x0001}) == 0x1p-24F);
  CHECK(to_float(Half{0x7BFF}) == kMaxHalf);
  CHECK(std::isinf(to_float(Half{0x7C00})));
  CHECK(std::isnan(to_float(to_half(NAN))));
  CHECK(to_half(65519).bits == 0x7BFF);
  CHECK(to_half(65520).bits == 0x7C00);
}

TEST_CASE("every half survives a round trip, and ties go to the even neighbour") {
  for (uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const float value = to_float(Half{bits});
    const float middle = (value + to_float(Half{static_cast<uint16_t>(bits + 1)})) / 2;
    REQUIRE(to_half(value).bits == bits);
    REQUIRE(to_half(-value).bits == (bits | 0x8000));
    REQUIRE(to_half(middle).bits == bits + bits % 2);
    REQUIRE(to_half(std::nextafter(middle, 0.0F)).bits == bits);
    REQUIRE(to_half(std::nextafter(middle, kMaxHalf)).bits == bits + 1);
  }
}

TEST_CASE("bfloat16 rounds to nearest even") {
  CHECK(to_bfloat(1 + 0x1p-8F).bits == 0x3F80);
  CHECK(to_bfloat(1 + 0x3p-8F).bits == 0x3F82);
  CHECK(to_float(Bfloat{0xC0A0}) == -5);
  CHECK(std::isnan(to_float(to_bfloat(NAN))));
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
