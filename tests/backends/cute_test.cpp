// Holds the emulator's mma and wgmma to CuTe, NVIDIA's own description of them. CuTe places every
// operand and makes every descriptor here, so nothing in this file knows where a value lies.
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <random>

#include "backends/cuda/emulator/emulator.h"
#include "backends/cuda/kernels/warpgroup.h"
#include "base/half.h"

// On the host, CuTe has no way to find an address in shared memory.
#include <cute/arch/util.hpp>
#define cast_smem_ptr_to_uint tileq::cuda::emulator::shared_address
#include <cute/tensor.hpp>

#include <cute/atom/mma_atom.hpp>

namespace tileq::cuda::emulator {
namespace {

namespace gmma = cute::SM90::GMMA;

struct Body {
  using Arguments = std::reference_wrapper<const std::function<void()>>;
  static constexpr const char* kName = "body";
  static constexpr int kThreads = kWarpgroupThreads;
  static void run(const Arguments& body) { body(); }
};

void run_block(int threads, const std::function<void()>& body) {
  open(as_sm_90())->launch(kernel_of<Body>(), {{}, threads, 32 << 10}, std::cref(body));
}

// Small integers, which are exact in either type. CuTe counts a matrix's rows fastest.
template <class Traits>
struct Problem {
  static constexpr int kRows = cute::size<0>(typename Traits::Shape_MNK());
  static constexpr int kTokens = cute::size<1>(typename Traits::Shape_MNK());
  static constexpr int kDepth = cute::size<2>(typename Traits::Shape_MNK());
  static constexpr bool kHalves = sizeof(typename Traits::ValTypeA) == 2;
  using Value = std::conditional_t<kHalves, Half, int8_t>;
  using Sum = std::conditional_t<kHalves, float, uint32_t>;

  Problem() {
    std::mt19937 engine(1);
    for (int& value : a) value = static_cast<int>(engine() % 201) - 100;
    for (int& value : b) value = static_cast<int>(engine() % 201) - 100;
  }

  static Value stored(int value) {
    if constexpr (kHalves) {
      return to_half(static_cast<float>(value));
    } else {
      return static_cast<int8_t>(value);
    }
  }

  template <class FragmentLayout>
  static auto fragment(std::span<const int> matrix) {
    constexpr int kCount = cute::size<1>(FragmentLayout());
    std::array<Value, kCount> values;
    for (int i = 0; i < kCount; ++i)
      values[i] = stored(matrix[FragmentLayout()(thread_index(), i)]);
    return std::bit_cast<Words<kCount * sizeof(Value) / 4>>(values);
  }

  template <int kCount>
  void check(const Sum (&sums)[kCount]) const {
    for (int i = 0; i < kCount; ++i) {
      const int place = typename Traits::CLayout()(thread_index(), i);
      int expected = 0;
      for (int k = 0; k < kDepth; ++k)
        expected += a[k * kRows + place % kRows] * b[k * kTokens + place / kRows];
      CHECK(sums[i] == static_cast<Sum>(expected));
    }
  }

  std::array<int, kRows * kDepth> a;
  std::array<int, kTokens * kDepth> b;
};

TEST_CASE_TEMPLATE("mma has CuTe's fragments", Instruction, cute::SM80_16x8x16_S32S8S8S32_TN,
                   cute::SM80_16x8x32_S32S8S8S32_TN, cute::SM80_16x8x16_F32F16F16F32_TN) {
  using Traits = cute::MMA_Traits<Instruction>;
  using Own = Problem<Traits>;
  const Own problem;
  run_block(kWarpLanes, [&] {
    const auto a = Own::template fragment<typename Traits::ALayout>(problem.a);
    const auto b = Own::template fragment<typename Traits::BLayout>(problem.b);
    typename Own::Sum sums[4] = {};
    if constexpr (Own::kHalves) {
      mma_halves(a, b, sums);
    } else if constexpr (Own::kDepth == 32) {
      mma_int8_k32(a, b, sums);
    } else {
      mma_int8_k16(a, b.at[0], sums);
    }
    problem.check(sums);
  });
}

TEST_CASE_TEMPLATE("loading matrices has CuTe's layouts", Instruction, cute::SM75_U32x4_LDSM_N,
                   cute::SM75_U16x8_LDSM_T) {
  using Traits = cute::Copy_Traits<Instruction>;
  run_block(kWarpLanes, [] {
    // Each fp16 is its own number, and CuTe's layouts count bits.
    for (int i = 0; i < 8; ++i)
      store(shared_memory() + 2 * (8 * lane_index() + i),
            static_cast<uint16_t>(8 * lane_index() + i));
    sync_block();
    const uint8_t* row = shared_memory() + typename Traits::SrcLayout()(lane_index(), 0) / 8;
    const auto halves = std::bit_cast<std::array<uint16_t, 8>>(
        std::is_same_v<Instruction, cute::SM75_U32x4_LDSM_N> ? load_matrices(row)
                                                             : load_matrices_transposed(row));
    for (int i = 0; i < 8; ++i)
      CHECK(halves[i] == typename Traits::DstLayout()(lane_index(), 16 * i) / 16);
  });
}

// B is each 32 bytes in turn of 64 rows of 128, which lie as the atom says.
template <class Traits, template <class> class Atom>
void check_wgmma() {
  using Own = Problem<Traits>;
  using Element = typename Traits::ValTypeB;
  constexpr int kStart = 3 * SwizzledRecords::kAlignment;
  constexpr bool kIsOurs = std::is_same_v<Atom<Element>, gmma::Layout_K_SW128_Atom<Element>>;
  const Own problem;
  for (int step = 0; step < 4; ++step) {
    run_block(kWarpgroupThreads, [&] {
      const auto whole = cute::make_tensor(
          cute::make_smem_ptr(reinterpret_cast<Element*>(shared_memory() + kStart)),
          cute::tile_to_shape(Atom<Element>(),
                              cute::Shape<cute::_64, cute::Int<4 * Own::kDepth>>()));
      const auto b = cute::local_tile(whole, cute::Shape<cute::_64, cute::Int<Own::kDepth>>(),
                                      cute::make_coord(0, step));
      for (int i = thread_index(); i < 64 * Own::kDepth; i += block_threads()) {
        store(&b(i % 64, i / 64), Own::stored(problem.b[i]));
        if (!kIsOurs) continue;
        const int byte = 32 * step + i / 64 * static_cast<int>(sizeof(Element));
        CHECK(shared_address(&b(i % 64, i / 64)) ==
              kStart + i % 64 * SwizzledRecords::kRowBytes +
                  SwizzledRecords::piece_at(i % 64, byte / 16) + byte % 16);
      }
      fence_for_async();
      sync_block();
      const uint64_t descriptor = gmma::make_gmma_desc<gmma::Major::K>(b);
      if (kIsOurs) CHECK(descriptor == descriptor_of(kStart) + 2 * step);

      Words<4> a[] = {Own::template fragment<typename Traits::ALayout>(problem.a)};
      typename Own::Sum sums[32];
      fence_products(a);
      wgmma(a[0], descriptor, sums, false);
      commit_products();
      wait_products<0>(sums);
      problem.check(sums);
    });
  }
}

using OfHalves = gmma::MMA_64x64x16_F32F16F16_RS<gmma::Major::K, gmma::Major::K>;

TEST_CASE_TEMPLATE("wgmma has CuTe's fragments, descriptors and swizzles", Instruction,
                   gmma::MMA_64x64x32_S32S8S8_RS_TN, OfHalves) {
  using Traits = cute::MMA_Traits<Instruction>;
  check_wgmma<Traits, gmma::Layout_K_SW128_Atom>();
  check_wgmma<Traits, gmma::Layout_K_SW64_Atom>();
  check_wgmma<Traits, gmma::Layout_K_SW32_Atom>();
  check_wgmma<Traits, gmma::Layout_K_INTER_Atom>();
}

}  // namespace
}  // namespace tileq::cuda::emulator
