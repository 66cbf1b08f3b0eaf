// Every interleaved format.
#include "quants/format_list.h"
#include "quants/formats/interleaved/codebook_quants.h"
#include "quants/formats/interleaved/iqk_quants.h"
#include "quants/formats/interleaved/k_quants.h"
#include "quants/formats/interleaved/short_blocks.h"

namespace tileq {
namespace {

// Turns a description into its entry in the list. One without a `Block` has the plain one's.
template <class Spec>
class InterleavedFormat {
 public:
  static constexpr Format describe() {
    static_assert(Spec::kRows == 4 || Spec::kRows == 8);
    static_assert(striped_bytes() == kPlain->block_bytes);
    static_assert(share()->block_bytes == kPlain->block_bytes);
    Format format{Spec::kIdentity, Element::kCoded, kPlain->block_weights, kPlain->block_bytes,
                  kPlain->coding};
    if (format.fallback.empty()) format.fallback = kPlain->name;
    format.interleaving = &kInterleaving;
    return format;
  }

 private:
  struct ShareSpec : Spec {
    static constexpr Coding kCoding = Spec::Plain::kCoding;
  };
  template <class Described>
  static constexpr Format kShare = CodedFormat<Described>::describe();

  static constexpr const Format* kPlain = [] {
    constexpr uint32_t kId = Spec::Plain::kIdentity.gguf_id;
    return kId < kInnerIds ? &*std::ranges::find(kFormats, kId, &Format::gguf_id)
                           : &*std::ranges::find(kInnerFormats, kId, &Format::gguf_id);
  }();

  static constexpr const Format* share() {
    if constexpr (requires { typename Spec::Block; }) return &kShare<ShareSpec>;
    return kPlain;
  }
  static constexpr KernelShape kernel_shape() {
    if constexpr (requires { Spec::kKernelShape; }) return Spec::kKernelShape;
    return {Spec::kRows};
  }
  static constexpr int striped_bytes() {
    int total = 0;
    for (const Stripes& each : Spec::kStripes) total += each.bytes;
    return total;
  }

  static constexpr Interleaving kInterleaving{Spec::kRows, kPlain, share(), Spec::kStripes,
                                              kernel_shape()};
};

template <class... Specs>
constexpr std::array<Format, sizeof...(Specs)> describe_all() {
  return {InterleavedFormat<Specs>::describe()...};
}

using namespace formats::interleaved;

constexpr auto kInterleavedFormats =
    describe_all<Q4R8, Q5R4, Q6R4, Q8R8, Iq4NlR4, Mxfp4R8, Q2KR4, Q3KR4, Q4KR4, Q5KR4, Q6KR4,
                 Iq4XsR8, Iq2KR4, Iq3KR4, Iq4KsR4, Iq4KR4, Iq5KsR4, Iq5KR4, Iq1SBundles,
                 Iq1MBundles, Iq2XxsR4, Iq2XsR4, Iq2SR4, Iq3XxsR4, Iq3SR4>();

}  // namespace

std::span<const Format> interleaved_formats() { return kInterleavedFormats; }

}  // namespace tileq
