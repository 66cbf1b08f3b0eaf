#include "tests/cli/command.h"

#include <sys/wait.h>

#include <cstdlib>

#include "ggml/gguf.h"
#include "models/text/text.h"

namespace tileq::test {
namespace {

std::string shell_word(const std::string& word) {
  return " '" + replace_all(word, "'", "'\\''") + "'";
}

}  // namespace

Outcome run_tileq(const std::vector<std::string>& arguments, const std::string& shell_prefix) {
  const Folder folder;
  std::string line = shell_prefix + shell_word(TILEQ_COMMAND);
  for (const std::string& argument : arguments) line += shell_word(argument);
  write_file(folder / "script",
             line + " >" + shell_word(folder / "out") + " 2>" + shell_word(folder / "log"));
  // A child of this process would be charged with this one's peak.
  const int status = std::system(concat("env time -q -f %M -o", shell_word(folder / "peak"), " sh",
                                        shell_word(folder / "script"))
                                     .c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(folder / "out"),
          read_file(folder / "log"), 1024 * std::stoll(read_file(folder / "peak"))};
}

std::string output_of(const std::vector<std::string>& arguments) {
  const Outcome outcome = run_tileq(arguments);
  REQUIRE_MESSAGE(outcome.status == 0, outcome.log);
  return outcome.out;
}

double number_after(const std::string& text, const std::string& label) {
  const size_t found = text.find(label);
  REQUIRE_MESSAGE(found != std::string::npos, text);
  return std::stod(text.substr(found + label.size()));
}

Workspace::Workspace() {
  write_gguf(small_llama(), model);
  std::string lines;
  for (int i = 0; i < 12; ++i) lines += concat("This is line ", i, " of the text.\n");
  write_file(text, lines);
}

void check_refusal(const Workspace& work, const std::vector<std::string>& arguments,
                   const std::string& cause, int status, const std::string& shell_prefix) {
  const auto listing = work.listing();
  const std::string model = read_file(work.model);
  const Outcome outcome = run_tileq(arguments, shell_prefix);
  CAPTURE(arguments[0]);
  CHECK(outcome.status == status);
  check_contains(outcome.log, cause);
  CHECK(work.listing() == listing);
  CHECK((read_file(work.model) == model));
}

}  // namespace tileq::test
