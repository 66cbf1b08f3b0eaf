#include <fmt/ranges.h>

#include "models/architecture.h"
#include "models/checkpoint/checkpoint.h"
#include "models/text/text.h"
#include "models/tokenizer/tokenizer.h"
#include "tools/cli/common.h"
#include "tools/cli/text_input.h"

namespace tileq::cli {
namespace {

std::string text_of(const TextArguments& arguments) {
  if (!arguments.file.empty()) return TextInput(arguments).whole();
  return arguments.escapes.value_or(true) ? expand_escapes(arguments.prompt) : arguments.prompt;
}

void print_text(std::string_view text) { print(printable(text, "\n\t")); }

}  // namespace

void tokenize(const TokenizeArguments& arguments) {
  const Tokenizer tokenizer(open_and_warn(arguments.model, Need::kTokenizer).metadata);
  const auto ids =
      tokenizer.encode(text_of(arguments), {.add_bos = !arguments.no_bos,
                                            .parse_special = !arguments.no_parse_special,
                                            .add_eos = !arguments.no_bos});
  if (arguments.as_list) {
    print(fmt::format("[{}]\n", fmt::join(ids, ", ")));
  } else if (!ids.empty()) {
    print(fmt::format("{}\n", fmt::join(ids, "\n")));
  }
  if (arguments.shows_count) print(fmt::format("Total number of tokens: {}\n", ids.size()));
}

void generate(const GenerateArguments& arguments) {
  const ModelData data = open_to_run(arguments.model, arguments);
  const Hyperparameters shape = Hyperparameters::read(data.metadata);
  const Tokenizer tokenizer(data.metadata);
  std::string prompt = text_of(arguments);
  if (!arguments.file.empty() && prompt.ends_with('\n')) prompt.pop_back();
  std::vector<int32_t> tokens = tokenizer.encode(prompt, {});
  if (const auto bos = tokenizer.bos(); bos && tokens.empty()) tokens = {*bos};
  if (tokens.empty()) fail("the prompt is empty, and the model has no BOS token to start from");

  const int64_t room = arguments.context > 0 ? arguments.context : shape.context;
  if (std::ssize(tokens) > room) {
    fail("the prompt has ", tokens.size(), " tokens, but the context is ", room);
  }
  const int64_t count = arguments.count < 0 ? room : arguments.count;
  const int64_t context = std::min(room, std::ssize(tokens) + count);
  Context model = load_model(data, arguments,
                             {std::min(arguments.micro_batch, std::ssize(tokens)), 1, context});

  if (arguments.shows_prompt) print_text(prompt);
  Sampler sampler(arguments.sampler);
  std::string pending;  // A token can end inside a character.
  int64_t position = 0;
  int64_t generated = 0;
  const Stopwatch watch;
  for (; generated < count && position + std::ssize(tokens) <= context; ++generated) {
    int32_t next = 0;
    model.evaluate(tokens, position, 1, [&](int64_t /*first*/, std::span<const float> logits) {
      next = sampler.pick(logits);
    });
    if (tokenizer.ends_text(next)) break;
    position += std::ssize(tokens);
    tokens = {next};
    pending += tokenizer.decode(next, prompt.empty() && generated == 0);
    const size_t whole = whole_characters(pending);
    print_text(std::string_view(pending).substr(0, whole));
    pending.erase(0, whole);
  }
  print_text(pending + "\n");
  log("{} tokens in {:.2f} s{}", generated, watch.seconds(),
      generated < count && position == context ? "; the context is full" : "");
  log_activity(model);
}

}  // namespace tileq::cli
