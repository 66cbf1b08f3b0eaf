#include <algorithm>
#include <array>

#include "models/architecture.h"

// Each name is a function that a file of this folder defines, and mostly that of the file.
#define TILEQ_ARCHITECTURES(X) \
  X(llama)                     \
  X(qwen2)                     \
  X(qwen3)                     \
  X(qwen3moe)                  \
  X(qwen3next)                 \
  X(qwen35)                    \
  X(qwen35moe)                 \
  X(deepseek2)                 \
  X(glm4moe)                   \
  X(minimax_m2)                \
  X(gpt_oss)                   \
  X(gemma3)                    \
  X(gemma4)                    \
  X(llama4)                    \
  X(phi3)                      \
  X(gpt2)

#define TILEQ_ONLY_QUANTIZED(X) X(falcon)

namespace tileq {

#define TILEQ_DECLARE_ARCHITECTURE(name) const Architecture* name##_architecture();
#define TILEQ_DECLARE_CONVENTIONS(name) const Conventions* name##_architecture();
#define TILEQ_CALL(name) name##_architecture(),

TILEQ_ARCHITECTURES(TILEQ_DECLARE_ARCHITECTURE)
TILEQ_ONLY_QUANTIZED(TILEQ_DECLARE_CONVENTIONS)

std::span<const Architecture* const> all_architectures() {
  static const std::array all = {TILEQ_ARCHITECTURES(TILEQ_CALL)};
  return all;
}

bool tolerates_unread_keys(const Architecture& architecture) {
  return std::ranges::count(
             std::array{llama_architecture(), qwen2_architecture(), qwen3_architecture(),
                        qwen3moe_architecture(), gemma3_architecture(), phi3_architecture(),
                        gpt2_architecture()},
             &architecture) > 0;
}

const Architecture& usual_speed_architecture(bool with_experts) {
  return with_experts ? *qwen3moe_architecture() : *llama_architecture();
}

std::span<const Conventions* const> other_conventions() {
  static const std::array all = {TILEQ_ONLY_QUANTIZED(TILEQ_CALL)};
  return all;
}

}  // namespace tileq
