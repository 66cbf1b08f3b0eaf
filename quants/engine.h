// The other programs that run GGUF files: which types each reads, and what each falls back to.
#pragma once

#include "quants/format.h"

namespace tileq {

enum class Engine { kLlamaCpp, kIk };

std::string_view engine_name(Engine engine);
bool reads(Engine engine, const Format& format);

// llama.cpp if it has the type, since ik_llama.cpp then runs the file too.
Engine engine_for(const Format& format);

// The format itself if llama.cpp has it, or else that engine's closest in size. A foreign one
// stays. Codebooks are slower to make and to run, so one replaces only another format of codewords.
const Format& nearest_in_llama_cpp(const Format& format);

// The format itself if such rows are whole blocks of it, or else the first of the engine's
// fallbacks that fits. A foreign one has none, and stays.
const Format& fitting_format(const Format& wanted, int64_t columns, Engine engine);

}  // namespace tileq
