// ik_llama.cpp's mixes for the interleaved presets that have a plain twin. They raise fewer tensors
// than the twins' mixes do, and only some of those to a type that is interleaved too.
#include "models/mix_engines.h"

namespace tileq::mix {
namespace twins {
namespace {

using enum Role;

constexpr std::string_view kBooks = "IQ2_XXS_R4 IQ2_XS_R4 IQ2_M_R4";

// clang-format off
constexpr Rule kLowest[] = {
    {kValue, kBooks, kExperts, "IQ4_K"},
    {kValue, kBooks, kFourToAKey, "IQ4_K"},
    {kValue, kBooks, kTwoToAKey, "IQ3_K"},
    {kValue, kBooks, kTwoExperts, "IQ3_K"},
    {kValue, "IQ2_M_R4", kAlways, "IQ3_S"},
    {kValue, kBooks, kAlways, "Q2_K"},

    {kKey, kBooks, kManyExperts, "Q4_K"},
    {kKey, kBooks, kAlways, ""},

    {kQuery, kBooks, kManyExperts, "Q4_K"},
    {kQuery, "IQ2_M_R4", kFused, "IQ3_XXS"},
    {kQuery, kBooks, kFused, "IQ2_K"},

    {kAttentionOutput, kBooks, kExperts, "Q5_K"},
    {kAttentionOutput, "IQ2_M_R4", kAlways, "IQ3_S"},

    {kDown, "IQ2_M_R4", kEarlyMatrix, "IQ3_S"},
    {kDown, kBooks, kEarlyMatrix, "Q2_K"},
};

constexpr Rule kUsual[] = {
    {kOutput, "", kOddRows, "Q8_0"},
    {kOutput, "IQ2_XXS_R4 IQ2_XS_R4 IQ2_M_R4 IQ2_K_R4 IQ3_XXS_R4 IQ3_K_R4", kTied, "IQ4_K"},
    {kOutput, "IQ2_XXS_R4 IQ2_XS_R4", kAlways, "Q5_K_R4"},
    {kOutput, "IQ2_M_R4 IQ2_K_R4 IQ3_XXS_R4 IQ3_K_R4", kAlways, "Q5_K"},
    {kOutput, "IQ3_S_R4 IQ4_KS_R4", kTied, "IQ5_K"},
    {kOutput, "Q6_K_R4 Q8_0_R8", kAlways, ""},
    {kOutput, "", kAlways, "Q6_K"},

    {kEmbeddings, "IQ2_XXS_R4 IQ2_XS_R4", kAlways, "Q2_K"},
    {kEmbeddings, "IQ2_M_R4", kAlways, "IQ3_S"},
    {kEmbeddings, "IQ3_XXS_R4", kAlways, "IQ3_K"},

    {kValue, "", kExperts, "Q8_0"},
    {kValue, "", k70B, ""},
    {kValue, "Q2_K_R4 Q3_K_R4 IQ3_XXS_R4", kFourToAKey, "Q4_K_R4"},
    {kValue, "Q4_K_R4", kFirstFour, "Q5_K"},
    {kValue, "IQ2_K_R4 IQ3_S_R4 IQ3_K_R4", kTwoToAKey, "IQ4_K_R4"},
    {kValue, "IQ2_K_R4", kAlways, "IQ3_K_R4"},
    {kValue, "IQ3_XXS_R4", kTwoToAKey, "IQ3_K_R4"},
    {kValue, "IQ3_XXS_R4", kUnguided, "IQ3_K_R4"},
    {kValue, "IQ4_NL_R4 IQ4_XS_R8 IQ4_K_R4", kTwoToAKey, "IQ5_K"},
    {kValue, "IQ4_KS_R4", kTwoToAKey, "IQ5_K_R4"},

    {kKey, "", kExperts, "Q8_0"},
    {kKey, "IQ3_XXS_R4", kAlways, "IQ2_S"},
    {kQuery, "IQ3_XXS_R4", kAlways, "IQ2_S"},

    {kAttentionOutput, "Q2_K_R4 Q3_K_R4 Q4_K_R4 IQ3_XXS_R4 IQ3_S_R4 IQ4_NL_R4", kExperts, "Q5_K"},
    {kAttentionOutput, "IQ2_K_R4 IQ3_K_R4 IQ4_XS_R8 IQ4_KS_R4 IQ4_K_R4 IQ5_KS_R4", kExperts, "Q5_K"},
    {kAttentionOutput, "IQ2_K_R4 IQ3_XXS_R4", kAlways, "IQ3_K_R4"},

    {kDown, "Q2_K_R4", kFirstEighth, "Q4_K_R4"},
    {kDown, "Q4_K_R4", kFirstEighth, "Q5_K"},
    {kDown, "IQ3_XXS_R4", kFirstEighth | kUnguided, "Q4_K_R4"},
    {kDown, "IQ3_XXS_R4", kUnguided, "IQ3_K_R4"},
    {kDown, "IQ4_NL_R4 IQ4_XS_R8", kFirstEighth | kUnguided, "Q5_K"},
    {kDown, "IQ4_KS_R4", kFirstEighth | kUnguided, "Q5_K_R4"},
    {kDown, "Q4_0_R8", kFirstEighth | kGuided, "IQ4_NL_R4"},
};
// clang-format on

}  // namespace
}  // namespace twins

EngineRules interleaved_rules() { return {twins::kLowest, twins::kUsual}; }

}  // namespace tileq::mix
