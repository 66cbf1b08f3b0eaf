// llama.cpp's codebooks. scripts/make_codebooks.py writes their codewords, in quants/codewords.cpp.
#pragma once

#include "quants/coding.h"

namespace tileq::formats {

extern const uint16_t kIq1Codewords[2048];
extern const uint16_t kIq2XxsCodewords[256];
extern const uint16_t kIq2XsCodewords[512];
extern const uint16_t kIq2SCodewords[1024];
extern const uint16_t kIq3XxsCodewords[256];
extern const uint16_t kIq3SCodewords[512];

// -1, 0 and 1 in eighths, less one. A shift of 2 puts them as far above.
inline constexpr int8_t kIq1Letters[] = {-9, -1, 7};
inline constexpr int8_t kIq2Letters[] = {8, 25, 43};
inline constexpr int8_t kIq3XxsLetters[] = {4, 12, 20, 28, 36, 44, 52, 62};
inline constexpr int8_t kIq3SLetters[] = {1, 3, 5, 7, 9, 11, 13, 15};

inline constexpr Codebook kIq1Book{kIq1Letters, kIq1Codewords};
inline constexpr Codebook kIq2XxsBook{kIq2Letters, kIq2XxsCodewords};
inline constexpr Codebook kIq2XsBook{kIq2Letters, kIq2XsCodewords};
inline constexpr Codebook kIq2SBook{kIq2Letters, kIq2SCodewords};
inline constexpr Codebook kIq3XxsBook{kIq3XxsLetters, kIq3XxsCodewords};
inline constexpr Codebook kIq3SBook{kIq3SLetters, kIq3SCodewords};

}  // namespace tileq::formats
