#pragma once

#include "pipeline/jobs/quantize.h"

namespace tileq {

// One file of a ladder.
struct Rung {
  std::string name;  // The end of its file's name, such as Q4_K_M or 4.5bpw.
  std::string word;  // As it was given, but a file without its folder.
  QuantizeOptions options;
};

// `word` is a type, a recipe file, a size or bits per weight. The type in `shared`, if it has one,
// serves a rung that names none.
Rung read_rung(const std::string& word, const QuantizeOptions& shared);

}  // namespace tileq
