#include "models/mix_engines.h"

namespace tileq::mix {
namespace llama_cpp {
namespace {

using enum Role;

constexpr std::string_view kCodebooks = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M";

// clang-format off
constexpr Rule kLowest[] = {
    {kValue, kCodebooks, kFourToAKey, "Q4_K"},
    {kValue, kCodebooks, kExperts, "Q4_K"},
    {kValue, "IQ2_S IQ2_M", kAlways, "IQ3_S"},
    {kValue, kCodebooks, kAlways, "Q2_K"},

    {kKey, kCodebooks, kEightExperts, "Q4_K"},

    {kAttentionOutput, kCodebooks, kEightExperts, "Q5_K"},
    {kAttentionOutput, "IQ1_S IQ1_M", kAlways, "IQ2_XXS"},
    {kAttentionOutput, "IQ2_S IQ2_M", kAlways, "IQ3_S"},

    {kDown, "IQ2_S IQ2_M", kEarlyMatrix, "IQ3_S"},
    {kDown, kCodebooks, kEarlyMatrix, "Q2_K"},
};

constexpr Rule kUsual[] = {
    {kOutput, "", kOddRows, "Q8_0"},
    {kOutput, "Q8_0", kAlways, ""},
    {kOutput, kCodebooks, kAlways, "Q5_K"},
    {kOutput, "IQ3_XXS", kAlways, "Q5_K"},
    {kOutput, "", kAlways, "Q6_K"},

    {kValue, "", kEightExperts, "Q8_0"},
    {kValue, "Q4_K_M Q5_K_M", kFavoured, "Q6_K"},
    {kValue, "Q2_K IQ3_M Q3_K_S Q3_K_M Q4_K_S Q4_K_M", k70B, "Q5_K"},
    {kValue, "Q2_K_S IQ3_XXS IQ3_XS IQ3_S", k70B | kFourToAKey, "Q5_K"},
    {kValue, "Q2_K Q2_K_S IQ3_XXS IQ3_XS IQ3_S", kFourToAKey, "Q4_K"},
    {kValue, "Q2_K", kAlways, "Q3_K"},
    {kValue, "IQ3_XXS", kUnguided, "IQ3_S"},
    {kValue, "Q3_K_M", kFirstTwo, "Q5_K"},
    {kValue, "IQ3_M Q3_K_M", kAlways, "Q4_K"},
    {kValue, "Q3_K_L", kAlways, "Q5_K"},
    {kValue, "Q4_K_S", kFirstFour, "Q5_K"},
    {kValue, "IQ4_NL IQ4_XS", kFourToAKey, "Q5_K"},

    {kKey, "", kEightExperts, "Q8_0"},

    {kAttentionOutput, "IQ3_XXS IQ3_XS IQ3_S IQ3_M", kEightExperts, "Q5_K"},
    {kAttentionOutput, "Q2_K Q3_K_S Q3_K_M Q4_K_S Q4_K_M IQ4_NL IQ4_XS", kEightExperts, "Q5_K"},
    {kAttentionOutput, "", kEightExperts, ""},
    {kAttentionOutput, "Q2_K", kAlways, "Q3_K"},
    {kAttentionOutput, "IQ3_XXS", kAlways, "IQ3_S"},
    {kAttentionOutput, "IQ3_M Q3_K_M", kAlways, "Q4_K"},
    {kAttentionOutput, "Q3_K_L", kAlways, "Q5_K"},

    {kDown, "IQ3_M", kFirstEighth, "Q4_K"},
    {kDown, "IQ3_M", kEightExperts | kFavoured, "Q4_K"},
};
// clang-format on

}  // namespace
}  // namespace llama_cpp

EngineRules llama_cpp_rules() { return {llama_cpp::kLowest, llama_cpp::kUsual}; }

}  // namespace tileq::mix
