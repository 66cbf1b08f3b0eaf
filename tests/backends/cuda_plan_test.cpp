#include <algorithm>
#include <random>

#include "backends/cpu/panel.h"
#include "backends/cuda/multiplier.h"
#include "backends/cuda/packing.h"
#include "base/arithmetic.h"
#include "quants/format_list.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("cuda-plan");

using namespace cuda;

MatrixView shape_of(int rows, int columns) {
  return {nullptr, nullptr, rows, columns, static_cast<int>(ceil_div(columns, kTileColumns)), {}};
}

TEST_CASE("every plan fits its device, and deals each step to one block") {
  std::mt19937 engine(1);
  const auto up_to = [&](int bits) {
    return static_cast<int>(1 + engine() % (1U << (1 + engine() % bits)));
  };
  for (int round = 0; round < 5000; ++round) {
    const DeviceInfo device{"", up_to(8), std::array{99, 163, 227}[round % 3] << 10};
    const Layout layout = Layout::of(all_formats()[engine() % all_formats().size()]);
    const MatrixView matrix = shape_of(up_to(17), 32 * up_to(10));
    const int tokens = up_to(12);
    const Choices choices{.method = kMethods[engine() % 3], .paths = {.wgmma = round % 2 == 0}};
    const Method method = choose_method(layout, choices, tokens, false);
    const MatmulPlan plan = plan_matmul(layout, matrix, tokens, method, device, choices);
    REQUIRE(plan.launch.shared_bytes <= device.shared_bytes);
    if (plan.kind == MatmulPlan::Kind::kGemv) {
      GemvArguments gemv{.x = {}, .parts = {{matrix, {}}}, .tokens = tokens};
      const float energy = 1;
      gemv.parts[0].matrix.energies = layout.is_coded() ? &energy : nullptr;
      gemv.parts[0].matrix.book_bytes = layout.book_bytes();
      const Launch launch = plan_gemv(gemv, 1, device.multiprocessors);
      REQUIRE(launch.shared_bytes <= device.shared_bytes);
      REQUIRE(launch.grid.x * gemv.tiles * kTileRows >= matrix.rows);
      continue;
    }

    const WorkSplit& split = plan.split;
    REQUIRE(
        plan.launch.threads <=
        (plan.kind == MatmulPlan::Kind::kWgmma ? kWgmmaThreads : kTileKernelWarps * kWarpLanes));
    REQUIRE(split.stages >= 2);
    REQUIRE(split.first_token(split.patches - 1) < tokens);
    REQUIRE(split.first_token(split.patches - 1) + split.patch_tokens >= tokens);
    REQUIRE(split.first_row(split.patches - 1) + split.patch_rows() >= matrix.rows);
    REQUIRE(split.first_step(split.blocks) == split.patches * split.patch_steps);
    const auto block = static_cast<int>(engine() % split.blocks);
    REQUIRE(split.owner(split.first_step(block)) == block);
    REQUIRE(split.owner(split.first_step(block + 1) - 1) == block);
    // Whatever the matrix, there are at most two patches of partial sums for a multiprocessor.
    REQUIRE(plan.workspace_bytes() <= int64_t{device.multiprocessors} * 2 * 256 * 128 * 4);
  }
}

std::pair<Method, MatmulPlan::Kind> kernel(const char* type, int64_t tokens, bool sensitive = false,
                                           Precision precision = Precision::kFast) {
  const Layout layout = Layout::of(format_named(type));
  const MatmulPlan chosen =
      plan_matmul(layout, shape_of(4096, 4096), tokens,
                  choose_method(layout, {precision}, tokens, sensitive), {"", 132, 227 << 10});
  return {chosen.method, chosen.kind};
}

TEST_CASE("the kernel follows the number of tokens") {
  using enum MatmulPlan::Kind;
  CHECK(kernel("IQ4_K", 2) == std::pair(Method::kDirect, kGemv));
  CHECK(kernel("IQ4_K", 3) == std::pair(Method::kFloat, kFew));
  CHECK(kernel("IQ4_KS", 3) == std::pair(Method::kDirect, kFew));
  CHECK(kernel("IQ4_K", 17) == std::pair(Method::kFolded, kMany));
  CHECK(kernel("IQ4_K", 512, true) == std::pair(Method::kDirect, kMany));
  CHECK(kernel("IQ4_K", 1, false, Precision::kExact) == std::pair(Method::kFloat, kFew));
  CHECK(kernel("Q2_K", 17) == std::pair(Method::kFloat, kMany));
  CHECK(kernel("Q8_0", 512) == std::pair(Method::kDirect, kMany));
  CHECK(kernel("BF16", 512) == std::pair(Method::kFloat, kMany));
}

TEST_CASE("codewords take gemv, the folded kernel, or else fp16") {
  using enum MatmulPlan::Kind;
  for (const char* type : {"IQ1_M", "IQ2_KL", "IQ3_S", "IQ4_KT"}) {
    CHECK(kernel(type, 2) == std::pair(Method::kDirect, kGemv));
    CHECK(kernel(type, 3) == std::pair(Method::kFloat, kFew));
    CHECK(kernel(type, 17) == std::pair(Method::kFolded, kMany));
    CHECK(kernel(type, 17, true) == std::pair(Method::kFloat, kMany));
  }
}

TEST_CASE("on sm_90, every format takes wgmma for a prompt, and folds only where it did") {
  const Choices choices{.paths = {.wgmma = true}};
  for (const Format& format : kKernelFormats) {
    const Layout layout = Layout::of(format);
    const MatmulPlan plan =
        plan_matmul(layout, shape_of(14336, 4096), 512, choose_method(layout, choices, 512, false),
                    {"", 132, 227 << 10}, choices);
    CHECK(plan.kind == MatmulPlan::Kind::kWgmma);
    CHECK(plan.split.patch_tokens == kWgmmaMostTokens);
    CHECK(plan.method == (layout.folds ? Method::kFolded : Method::kFloat));
  }
}

TEST_CASE("a matrix is at most 6% larger than in its file, or 10% with codewords or row scales") {
  for (const auto formats : {all_formats(), inner_formats()}) {
    for (const Format& format : formats) {
      CAPTURE(std::string(format.name));
      const Tensor tensor{"", &format, {4096, 4096}, {}};
      const bool is_dense = format.coding.has_codewords() || format.coding.has<RowScales>();
      CHECK(Matrix(tensor).bytes() >= tensor.bytes());
      // Ternary and binary types have the tiles of the imported type of two bits.
      if (format.coding.has<FloatScales>()) {
        CHECK(Layout::of(format) ==
              Layout::of(format_named(concat("GPTQ2_G", format.block_weights))));
        continue;
      }
      if (format.element == Element::kFloat8) continue;  // See the next case.
      CHECK(Matrix(tensor).bytes() <= tensor.bytes() * (is_dense ? 110 : 106) / 100);
    }
  }
}

TEST_CASE("F8_E4M3 has the tiles of its values in F16") {
  constexpr int kColumns = 254;
  const Tensor bytes = every_e4m3(1);
  const Tensor halves = encoded(format_named("F16"), kColumns, bytes.decode(0, 1));
  const Layout layout = Layout::of(*halves.format);
  REQUIRE(Layout::of(*bytes.format) == layout);
  const auto tiles_of = [&](const Tensor& tensor) {
    std::vector<uint8_t> tiles(
        layout.tile_at(kRowPanelHeight, 0, ceil_div(kColumns, kTileColumns)));
    pack_row(*tensor.format, tensor.read(0, 1).data(), kColumns, 11, tiles.data());
    return tiles;
  };
  CHECK((tiles_of(bytes) == tiles_of(halves)));
}

TEST_CASE("the tests' formats have every layout that either backend compiles kernels for") {
  for (const Format& compiled : kKernelFormats) {
    CAPTURE(compiled.gguf_id);
    CHECK(std::ranges::any_of(kernel_formats(), [&](const Format* tested) {
      return Layout::of(*tested) == Layout::of(compiled) &&
             cpu::PanelLayout::of(tested->coding) == cpu::PanelLayout::of(compiled.coding);
    }));
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
