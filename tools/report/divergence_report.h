#pragma once

#include <string>

#include "pipeline/evaluate/perplexity.h"

namespace tileq {

// Of scores that had a base. Scripts read these lines, so their labels and spacing are
// llama-perplexity's.
std::string divergence_report(Scores scores);

}  // namespace tileq
