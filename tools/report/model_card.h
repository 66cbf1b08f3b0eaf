// The README.md of a ladder's folder, for Hugging Face's hub.
#pragma once

#include "pipeline/jobs/ladder.h"

namespace tileq {

inline constexpr const char* kCardName = "README.md";
inline constexpr const char* kPlotName = "kld.svg";

// A card's own part lies between two marks. Whatever a publisher writes outside them stays.
bool has_card_marks(std::string_view card);

// The front matter and the title, which only a new card gets.
std::string card_head(const LadderOptions& options, const LadderResult& result);

// `old` is the card so far, which is empty or has the marks.
std::string model_card(const LadderOptions& options, const LadderResult& result,
                       std::string_view old);

}  // namespace tileq
