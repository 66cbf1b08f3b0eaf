// Each unpacker and each sweep alone in a loop, for scripts/kernel_report.py to count the
// instructions of. Nothing else compiles this, and nothing launches it.
#include <utility>
#include <vector>

#include "backends/cuda/kernels/gemv.h"
#include "backends/cuda/kernels/products.h"

namespace tileq::cuda::TILEQ_TARGET::counted {

struct Counted {
  using Arguments = MatmulArguments;
  static constexpr const char* kName = "counted";
  static constexpr int kThreads = kTileKernelWarps * kWarpLanes;
  static constexpr int kBlocks = 1;
};

template <uint32_t kGgufId, int kBranch>
struct OfGemv : Counted {
  static TILEQ_DEVICE void run(const Arguments& a) {
    GemvRange range{a.records, a.tokens, 0, a.matrix.tile_columns, a.matrix.rows, 0, 0};
    range.multiply<LayoutAt<kBranch>>(a.matrix);
  }
};

// It stores what it has unpacked, and the script leaves the stores out.
template <uint32_t kGgufId, int kBranch, class Product>
struct OfUnpacking : Counted {
  static TILEQ_DEVICE void run(const Arguments& a) {
    MatrixView matrix = a.matrix;
    matrix.branch = kBranch;
    TILEQ_ROLLED
    for (int at = 0; at < a.tokens; at += matrix.row_panel_bytes()) {
      Product product{};
      visit_tile_layout<Product>(kBranch, [&](auto layout) TILEQ_INLINED {
        product.unpack(Tile<decltype(layout)>(matrix, shared_memory() + at), 0);
      });
      uint32_t words[sizeof(Product) / 4];
      memcpy(words, &product, sizeof(words));
      TILEQ_UNROLLED
      for (size_t i = 0; i < sizeof(Product) / 4; ++i)
        store(a.workspace + kWarpLanes * i + lane_index(), words[i]);
    }
  }
};

template <class Product>
struct OfSweep : Counted {
  static TILEQ_DEVICE void run(const Arguments& a) {
    Product product;
    uint32_t words[sizeof(Product) / 4];
    TILEQ_UNROLLED
    for (size_t i = 0; i < sizeof(Product) / 4; ++i)
      words[i] = load<uint32_t>(a.workspace + kWarpLanes * i + lane_index());
    memcpy(static_cast<void*>(&product), words, sizeof(words));
    RowPanelSums sums[8] = {};
    TILEQ_ROLLED
    for (int at = 0; at < a.tokens; at += a.matrix.tile_bytes) {
      TILEQ_UNROLLED
      for (int i = 0; i < 8; ++i)
        product.template add<true>(shared_memory() + at + 8 * i * record_bytes(Product::kMethod),
                                   sums[i]);
    }
    TILEQ_UNROLLED
    for (int i = 0; i < 64; ++i)
      store(a.workspace + kWarpLanes * i + lane_index(), sums[i / 8][i / 4 % 2][i % 4]);
  }
};

template <size_t kIndex>
void add_format(std::vector<KernelCode>& all) {
  constexpr Layout kLayout = Layout::of(kKernelFormats[kIndex]);
  constexpr uint32_t kId = kKernelFormats[kIndex].gguf_id;
  constexpr int kBranch = kLayouts.branch_of(kLayout);
  all.push_back(kernel_of<OfGemv<kId, kBranch>>());
  all.push_back(kernel_of<OfUnpacking<kId, kBranch, HalfProduct>>());
  if constexpr (kLayout.folds) all.push_back(kernel_of<OfUnpacking<kId, kBranch, FoldedProduct>>());
  if constexpr (kLayout.has_wide_direct_kernel()) {
    using Direct = DirectProduct<kLayout.slice_groups(), kLayout.has_minimums>;
    all.push_back(kernel_of<OfUnpacking<kId, kBranch, Direct>>());
    all.push_back(kernel_of<OfSweep<Direct>>());
  }
}

std::vector<KernelCode> kernels() {
  std::vector<KernelCode> all = {kernel_of<OfSweep<FoldedProduct>>(),
                                 kernel_of<OfSweep<HalfProduct>>()};
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) { (add_format<kIndex>(all), ...); }
  (std::make_index_sequence<kKernelFormats.size()>());
  return all;
}

}  // namespace tileq::cuda::TILEQ_TARGET::counted
