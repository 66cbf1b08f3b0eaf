// Every format. Backends include this to compile kernels for the codings that occur in it;
// other code calls all_formats() or find_format().
#pragma once

#include <array>

#include "quants/block_io.h"
#include "quants/format.h"
#include "quants/formats/grouped.h"
#include "quants/formats/iq1_kt.h"
#include "quants/formats/iq1_m.h"
#include "quants/formats/iq1_m_r4.h"
#include "quants/formats/iq1_s.h"
#include "quants/formats/iq1_s_r4.h"
#include "quants/formats/iq2_k.h"
#include "quants/formats/iq2_kl.h"
#include "quants/formats/iq2_ks.h"
#include "quants/formats/iq2_kt.h"
#include "quants/formats/iq2_s.h"
#include "quants/formats/iq2_xs.h"
#include "quants/formats/iq2_xxs.h"
#include "quants/formats/iq3_k.h"
#include "quants/formats/iq3_ks.h"
#include "quants/formats/iq3_kt.h"
#include "quants/formats/iq3_s.h"
#include "quants/formats/iq3_xxs.h"
#include "quants/formats/iq4_k.h"
#include "quants/formats/iq4_ks.h"
#include "quants/formats/iq4_kss.h"
#include "quants/formats/iq4_kt.h"
#include "quants/formats/iq4_nl.h"
#include "quants/formats/iq4_xs.h"
#include "quants/formats/iq5_k.h"
#include "quants/formats/iq5_ks.h"
#include "quants/formats/iq6_k.h"
#include "quants/formats/mxfp4.h"
#include "quants/formats/nvfp4.h"
#include "quants/formats/q1_0.h"
#include "quants/formats/q2_0.h"
#include "quants/formats/q2_k.h"
#include "quants/formats/q3_k.h"
#include "quants/formats/q4_0.h"
#include "quants/formats/q4_1.h"
#include "quants/formats/q4_k.h"
#include "quants/formats/q5_0.h"
#include "quants/formats/q5_1.h"
#include "quants/formats/q5_k.h"
#include "quants/formats/q6_0.h"
#include "quants/formats/q6_k.h"
#include "quants/formats/q8_0.h"
#include "quants/formats/tq1_0.h"
#include "quants/formats/tq2_0.h"

namespace tileq {

inline constexpr std::array kFormats = {
    Format{{.name = "F32", .gguf_id = 0, .file_type = 0}, Element::kFloat32, 1, 4},
    Format{{.name = "F16", .gguf_id = 1, .file_type = 1}, Element::kFloat16, 1, 2},
    Format{{.name = "BF16", .gguf_id = 30, .file_type = 32}, Element::kBfloat16, 1, 2},
    Format{{.name = "F8_E4M3", .gguf_id = 43, .file_type = 42}, Element::kFloat8, 1, 1},
    CodedFormat<formats::Q4_0>::describe(),
    CodedFormat<formats::Q4_1>::describe(),
    CodedFormat<formats::Q5_0>::describe(),
    CodedFormat<formats::Q5_1>::describe(),
    CodedFormat<formats::Q6_0>::describe(),
    CodedFormat<formats::Q8_0>::describe(),
    CodedFormat<formats::Iq4Nl>::describe(),
    CodedFormat<formats::Mxfp4>::describe(),
    CodedFormat<formats::Q2K>::describe(),
    CodedFormat<formats::Q3K>::describe(),
    CodedFormat<formats::Q4K>::describe(),
    CodedFormat<formats::Q5K>::describe(),
    CodedFormat<formats::Q6K>::describe(),
    CodedFormat<formats::Iq4Xs>::describe(),
    CodedFormat<formats::Iq2K>::describe(),
    CodedFormat<formats::Iq3K>::describe(),
    CodedFormat<formats::Iq4Ks>::describe(),
    CodedFormat<formats::Iq4K>::describe(),
    CodedFormat<formats::Iq5Ks>::describe(),
    CodedFormat<formats::Iq5K>::describe(),
    CodedFormat<formats::Iq6K>::describe(),
    CodedFormat<formats::Iq1S>::describe(),
    CodedFormat<formats::Iq1M>::describe(),
    CodedFormat<formats::Iq2Xxs>::describe(),
    CodedFormat<formats::Iq2Xs>::describe(),
    CodedFormat<formats::Iq2S>::describe(),
    CodedFormat<formats::Iq3Xxs>::describe(),
    CodedFormat<formats::Iq3S>::describe(),
    CodedFormat<formats::Iq2Ks>::describe(),
    CodedFormat<formats::Iq2Kl>::describe(),
    CodedFormat<formats::Iq3Ks>::describe(),
    CodedFormat<formats::Iq4Kss>::describe(),
    CodedFormat<formats::Iq1Kt>::describe(),
    CodedFormat<formats::Iq2Kt>::describe(),
    CodedFormat<formats::Iq3Kt>::describe(),
    CodedFormat<formats::Iq4Kt>::describe(),
    CodedFormat<formats::TQ2_0>::describe(),
    CodedFormat<formats::TQ1_0>::describe(),
    CodedFormat<formats::Q2_0>::describe(),
    CodedFormat<formats::Q1_0>::describe(),
    CodedFormat<formats::Nvfp4>::describe(),
};

inline constexpr std::array kInnerFormats = {
    CodedFormat<formats::Iq1SR4>::describe(),
    CodedFormat<formats::Iq1MR4>::describe(),
};

// Those, and a grouped format for each width and group size that a backend may tell apart.
inline constexpr auto kKernelFormats = [] {
  constexpr std::array kAlphabets = {Alphabet::kUniform2, Alphabet::kUniform3, Alphabet::kUniform4,
                                     Alphabet::kUniform8, Alphabet::kNf4};
  constexpr std::array kGroups = {32, 64, 128};
  std::array<Format, kFormats.size() + kInnerFormats.size() + kAlphabets.size() * kGroups.size()>
      all{};
  auto* next = std::ranges::copy(kFormats, all.data()).out;
  next = std::ranges::copy(kInnerFormats, next).out;
  for (const Alphabet alphabet : kAlphabets) {
    for (const int group : kGroups) *next++ = formats::describe({alphabet, group});
  }
  return all;
}();

}  // namespace tileq
