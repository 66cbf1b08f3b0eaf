#include "models/tokenizer/token_families.h"

#include <algorithm>

#include "models/tokenizer/tokenizer.h"

namespace tileq {

const TokenFamily& token_family(const std::function<bool(const std::string& token)>& is_added) {
  static const std::vector<TokenFamily> families = {
      // GLM's reply ends where the turn of the user or of a tool begins.
      {.sign = "[gMASK]",
       .tokenizer_name = "glm4",
       .bos = "[gMASK]",
       .endings = {"<|user|>", "<|observation|>"}},
      // A reply of gpt-oss, or of Solar Open, is several messages, and <|end|> closes only one.
      {.sign = "<|return|>",
       .endings = {"<|return|>", "<|endoftext|>", "<|call|>"},
       .false_ending = "<|end|>"},
      {.sign = "<|flush|>", .endings = {"<|flush|>", "<|calls|>"}, .false_ending = "<|end|>"},
      // Kimi.
      {.sign = "<|im_middle|>", .endings = {"<|im_end|>", "[EOT]", "[EOS]"}},
      {.sign = "[e~[", .tokenizer_name = "minimax-m2", .endings = {"[e~["}},
      {.sign = "<|header_start|>", .tokenizer_name = "llama4", .endings = {"<|eot|>", "<|eom|>"}},
      {.sign = "<turn|>",
       .tokenizer_name = kMergedPiecesKind,
       .endings = {"<turn|>", "<eos>", "<|tool_response>"},
       .shown = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>",
                 "<tool_response|>", "<|\"|>"}},
  };
  static const TokenFamily none{};
  const auto found = std::ranges::find_if(families, is_added, &TokenFamily::sign);
  return found == families.end() ? none : *found;
}

}  // namespace tileq
