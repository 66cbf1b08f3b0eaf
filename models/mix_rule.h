// The terms in which a preset's mix is written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tileq {

enum class Role {
  kOther,
  kEmbeddings,
  kOutput,
  kQuery,
  kKey,
  kValue,
  kQkv,
  kAttentionOutput,
  kGate,
  kUp,
  kDown,
  kRouter
};
inline constexpr size_t kRoles = static_cast<size_t>(Role::kRouter) + 1;

namespace mix {

// What a mix may ask about a tensor and its model.
enum Fact : uint32_t {
  kAlways = 0,
  kTied = 1 << 0,
  kOddRows = 1 << 1,    // Not whole spans.
  kExperts = 1 << 2,    // Four or more.
  kTwoToAKey = 1 << 3,  // At least so many query heads.
  kFourToAKey = 1 << 4,
  k70B = 1 << 5,
  kLargeVocabulary = 1 << 6,  // In a model of 8B or 70B.
  kGuided = 1 << 7,
  kUnguided = 1 << 8,
  kFirstTwo = 1 << 9,  // Of the layers, or for values, of those layers that have them.
  kFirstFour = 1 << 10,
  kFirstSixteenth = 1 << 11,
  kFirstEighth = 1 << 12,
  kFavoured = 1 << 13,  // The first and last eighths, and every third layer between.
  kEightExperts = 1 << 14,
  kTwoExperts = 1 << 15,   // Or more.
  kManyExperts = 1 << 16,  // Eight or more.
  kFirstLayer = 1 << 17,
  kMiddle = 1 << 18,       // Between the first and last eighths.
  kEarlyMatrix = 1 << 19,  // As kFirstEighth, but counting each down matrix of a layer.
  kSharedExpert = 1 << 20,
  kFused = 1 << 21,  // Queries, keys and values in one matrix.
};

struct Rule {
  Role role;
  std::string_view presets;  // Empty for all.
  uint32_t facts;            // All must hold.
  std::string_view type;     // Empty for the preset's own.
};

}  // namespace mix
}  // namespace tileq
