// Falcon. tileq neither converts nor runs it, but both engines give it a mix of its own.
#include "models/conventions.h"

namespace tileq {
namespace {

using enum Role;
using namespace mix;

// clang-format off
constexpr Rule kRules[] = {
    {kOutput, "", kAlways, "Q8_0"},

    {kAttentionOutput, "Q3_K_L", kAlways, "Q4_K"},
    {kAttentionOutput, "", kAlways, ""},

    {kDown, "Q3_K_M", kFirstSixteenth, "Q5_K"},
    {kDown, "Q3_K_M", kFavoured, "Q4_K"},
    {kDown, "Q3_K_L", kAlways, "Q4_K"},
    {kDown, "Q4_K_M", kFirstSixteenth, "Q6_K"},
    {kDown, "Q4_K_M", kFavoured, "Q5_K"},
    {kDown, "Q3_K_M Q4_K_S Q4_K_R4", kAlways, ""},
};
// clang-format on

struct Falcon : Conventions {
  using Conventions::Conventions;

  std::span<const Rule> mix_rules() const override { return kRules; }
};

}  // namespace

const Conventions* falcon_architecture() {
  static const Falcon conventions("falcon");
  return &conventions;
}

}  // namespace tileq
