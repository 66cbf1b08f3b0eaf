// As much of the shell's syntax as recipes use: quotes, comments, continued lines and variables.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tileq {

struct ShellWord {
  std::string text;
  std::string unknown{};  // A variable or command in it, whose value only a shell would know.
};

struct ShellScript {
  std::vector<std::vector<ShellWord>> commands;  // Without their assignments.
  // Each NAME=VALUE whose value was never read, in order.
  std::vector<std::pair<std::string, ShellWord>> unread;
};

// A command that only joins the lines of a variable, and drops its comments, gives that variable.
// Refuses a quote or a $( that is never closed.
ShellScript read_shell_words(std::string_view text);

// One line, with quotes where a shell needs them.
std::string as_shell_words(const std::vector<std::string>& words);

}  // namespace tileq
