// The commands that take a prompt.
#include <fmt/ranges.h>

#include "tools/cli/commands.h"
#include "tools/cli/common.h"

namespace tileq::cli {

void tokenize(const TokenizeArguments& arguments) {
  Console console;
  const std::vector<int32_t> ids = tokenize_text(arguments, console);
  if (arguments.as_list) {
    print(fmt::format("[{}]\n", fmt::join(ids, ", ")));
  } else if (!ids.empty()) {
    print(fmt::format("{}\n", fmt::join(ids, "\n")));
  }
  if (arguments.shows_count) print(fmt::format("Total number of tokens: {}\n", ids.size()));
}

void generate(const GenerateOptions& options) {
  TextConsole console;
  generate_text(options, console);
}

}  // namespace tileq::cli
