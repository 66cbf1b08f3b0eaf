#include "models/mix_engines.h"

namespace tileq::mix {
namespace ik {
namespace {

using enum Role;

constexpr std::string_view kPlain = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ2_KS";
constexpr std::string_view kPlainAndTrellis =
    "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ2_KS IQ2_KT";
constexpr std::string_view kInterleaved = "IQ1_S_R4 IQ1_M_R4";

// clang-format off
constexpr Rule kLowest[] = {
    {kValue, kPlainAndTrellis, kExperts, "IQ4_K"},
    {kValue, kPlainAndTrellis, kFourToAKey, "IQ4_K"},
    {kValue, kPlainAndTrellis, kTwoToAKey, "IQ3_K"},
    {kValue, kPlain, kTwoExperts, "IQ3_K"},
    {kValue, "IQ2_S IQ2_M", kAlways, "IQ3_S"},
    {kValue, kPlainAndTrellis, kAlways, "Q2_K"},
    {kValue, kInterleaved, kExperts, "IQ4_K_R4"},
    {kValue, kInterleaved, kFourToAKey, "IQ4_K_R4"},
    {kValue, kInterleaved, kTwoToAKey, "IQ3_K_R4"},
    {kValue, kInterleaved, kAlways, "Q2_K_R4"},

    {kKey, kPlainAndTrellis, kManyExperts, "Q4_K"},
    {kKey, kPlainAndTrellis, kAlways, ""},
    {kKey, kInterleaved, kManyExperts, "Q4_K_R4"},
    {kKey, kInterleaved, kAlways, ""},

    {kQuery, kPlainAndTrellis, kManyExperts, "Q4_K"},
    {kQuery, "IQ2_S IQ2_M", kFused, "IQ3_XXS"},
    {kQuery, kPlain, kFused, "IQ2_K"},
    {kQuery, "IQ2_KT", kFused, "IQ3_K"},
    {kQuery, kInterleaved, kManyExperts, "Q4_K_R4"},
    {kQuery, kInterleaved, kFused, "IQ2_K_R4"},

    {kAttentionOutput, kPlainAndTrellis, kExperts, "Q5_K"},
    {kAttentionOutput, "IQ1_S IQ1_M", kAlways, "IQ2_K"},
    {kAttentionOutput, "IQ2_S IQ2_M", kAlways, "IQ3_S"},
    {kAttentionOutput, "IQ2_KT", kAlways, "IQ3_K"},
    {kAttentionOutput, kInterleaved, kExperts, "Q5_K_R4"},
    {kAttentionOutput, kInterleaved, kAlways, "IQ2_K_R4"},

    {kDown, "IQ2_S IQ2_M", kEarlyMatrix, "IQ3_S"},
    {kDown, kPlain, kEarlyMatrix, "Q2_K"},
    {kDown, "IQ2_KT", kManyExperts | kFirstLayer, "IQ3_K"},
    {kDown, "IQ2_KT", kSharedExpert, "IQ4_K"},
    {kDown, "IQ2_KT", kFirstEighth, "IQ3_K"},
    {kDown, kInterleaved, kManyExperts | kFirstLayer, "IQ3_K_R4"},
    {kDown, kInterleaved, kSharedExpert, "IQ4_K_R4"},
    {kDown, kInterleaved, kFirstEighth, "Q2_K_R4"},

    {kGate, "IQ2_KT", kManyExperts | kFirstLayer, "IQ3_K"},
    {kGate, "IQ2_KT", kSharedExpert, "IQ4_K"},
    {kGate, kInterleaved, kManyExperts | kFirstLayer, "IQ3_K_R4"},
    {kGate, kInterleaved, kSharedExpert, "IQ4_K_R4"},

    {kUp, "IQ2_KT", kManyExperts | kFirstLayer, "IQ3_K"},
    {kUp, "IQ2_KT", kSharedExpert, "IQ4_K"},
    {kUp, kInterleaved, kManyExperts | kFirstLayer, "IQ3_K_R4"},
    {kUp, kInterleaved, kSharedExpert, "IQ4_K_R4"},
};

constexpr std::string_view kSmallOutput =
    "IQ1_S IQ1_S_R4 IQ1_M IQ1_M_R4 IQ1_KT IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ2_KS IQ2_KT IQ2_K IQ2_KL "
    "IQ3_XXS IQ3_KS IQ3_KT IQ3_K";

constexpr Rule kUsual[] = {
    {kOutput, "", kOddRows, "Q8_0"},
    {kOutput, kSmallOutput, kTied, "IQ4_K"},
    {kOutput, kSmallOutput, kAlways, "Q5_K"},
    {kOutput, "IQ3_S IQ3_M IQ3_KL IQ4_XS IQ4_KSS IQ4_KS", kTied, "IQ5_K"},
    {kOutput, "IQ6_K Q8_0", kAlways, ""},
    {kOutput, "", kAlways, "Q6_K"},

    {kEmbeddings, kInterleaved, kAlways, "Q2_K"},
    {kEmbeddings, "IQ3_KT", kAlways, "IQ3_S"},

    {kValue, "", kExperts, "Q8_0"},
    {kValue, "Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M", k70B, "Q5_K"},
    {kValue, "IQ3_K IQ3_KL", k70B, "IQ5_K"},
    {kValue, "", k70B, ""},
    {kValue, "Q2_K Q2_K_S IQ3_XXS Q3_K_S", kFourToAKey, "Q4_K"},
    {kValue, "Q2_K", kAlways, "Q3_K"},
    {kValue, "Q3_K_M", kFirstTwo, "Q5_K"},
    {kValue, "Q3_K_M", kAlways, "Q4_K"},
    {kValue, "Q3_K_L", kAlways, "Q5_K"},
    {kValue, "Q4_K_M Q5_K_M", kFavoured, "Q6_K"},
    {kValue, "Q4_K_S", kFirstFour, "Q5_K"},
    {kValue, "Q4_K_S Q4_K_M", kFourToAKey, "Q5_K"},
    {kValue, "Q5_K_M", kFourToAKey, "Q6_K"},
    {kValue, "Q5_K_S", kLargeVocabulary, "Q6_K"},
    {kValue, "IQ3_XXS", kTwoToAKey, "IQ3_K"},
    {kValue, "IQ3_XXS", kUnguided, "IQ3_S"},
    {kValue, "IQ2_KL IQ3_KS", kTwoToAKey, "IQ4_KS"},
    {kValue, "IQ2_K IQ3_XS IQ3_S IQ3_K", kTwoToAKey, "IQ4_K"},
    {kValue, "IQ3_KT", kFourToAKey, "IQ4_K"},
    {kValue, "IQ2_K IQ3_KT", kAlways, "IQ3_K"},
    {kValue, "IQ3_M IQ3_KL IQ4_NL IQ4_XS IQ4_KSS IQ4_KS IQ4_K", kTwoToAKey, "IQ5_K"},
    {kValue, "IQ4_KT", kFourToAKey, "IQ5_K"},
    {kValue, "IQ3_M IQ3_KL IQ4_KT", kAlways, "IQ4_K"},
    {kValue, "IQ5_KS IQ5_K", kLargeVocabulary, "IQ6_K"},

    {kKey, "", kExperts, "Q8_0"},

    {kQuery, "Q5_K_S", kLargeVocabulary, "Q4_K"},
    {kQuery, "IQ5_KS", kLargeVocabulary, "IQ4_KS"},
    {kQuery, "IQ5_K", kLargeVocabulary, "IQ4_K"},

    {kAttentionOutput, "Q2_K Q3_K_S Q3_K_M Q4_K_S Q4_K_M", kExperts, "Q5_K"},
    {kAttentionOutput, "IQ3_XXS IQ3_XS IQ3_S IQ3_M IQ3_KS IQ3_KT IQ4_KSS", kExperts, "Q5_K"},
    {kAttentionOutput, "IQ2_K IQ3_K IQ3_KL IQ4_NL IQ4_XS IQ4_KS IQ4_K IQ5_KS", kExperts, "Q5_K"},
    {kAttentionOutput, "IQ2_KL", kExperts, "IQ4_KS"},
    {kAttentionOutput, "", kExperts, ""},
    {kAttentionOutput, "Q2_K", kAlways, "Q3_K"},
    {kAttentionOutput, "Q3_K_M", kAlways, "Q4_K"},
    {kAttentionOutput, "Q3_K_L", kAlways, "Q5_K"},
    {kAttentionOutput, "IQ2_K", kAlways, "IQ3_K"},
    {kAttentionOutput, "IQ3_XXS", kAlways, "IQ3_S"},
    {kAttentionOutput, "IQ3_KT", kFourToAKey, "IQ3_K"},
    {kAttentionOutput, "IQ3_M", kAlways, "IQ4_K"},
    {kAttentionOutput, "IQ3_KL", kAlways, "IQ4_KS"},

    {kDown, "IQ3_KT", kFirstEighth | kUnguided, "IQ4_K"},
    {kDown, "IQ3_KT", kUnguided, "IQ3_K"},
    {kDown, "IQ3_M", kFirstEighth, "IQ4_K"},
    {kDown, "IQ3_M", kExperts | kFavoured, "IQ4_K"},
    {kDown, "IQ3_KL", kFavoured, "IQ4_KS"},
    {kDown, "IQ4_KSS IQ4_KS", kFirstEighth | kUnguided, "Q5_K"},

    {kGate, "IQ3_KL", kFavoured, "IQ4_KS"},
    {kUp, "IQ3_KL", kFavoured, "IQ4_KS"},
};
// clang-format on

}  // namespace
}  // namespace ik

EngineRules ik_rules() { return {ik::kLowest, ik::kUsual}; }

}  // namespace tileq::mix
