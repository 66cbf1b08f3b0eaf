// The command that talks to a model, on a terminal or through pipes.

#include <cstdio>

#include "pipeline/os/os.h"
#include "tools/cli/commands.h"
#include "tools/cli/common.h"
#include "tools/cli/process.h"

namespace tileq::cli {
namespace {

// Without its line end. None at the end of the input.
std::optional<std::string> read_line() {
  std::string line;
  for (int byte = std::getchar(); byte != '\n'; byte = std::getchar()) {
    if (byte == EOF && line.empty()) return {};
    if (byte == EOF) break;
    if (line.size() == kMaxConversationBytes)
      fail("a line is above the limit of ", kMaxConversationBytes, " bytes");
    line += static_cast<char>(byte);
  }
  if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

class Talk {
 public:
  explicit Talk(const ChatArguments& arguments)
      : arguments_(arguments), dialogue_(arguments, console_) {}

  void run() {
    if (const std::optional<std::string>& first = dialogue_.first_message()) {
      answer(*first);
      if (arguments_.is_single_turn) return;
    }
    if (is_terminal_) log("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit ends.");
    while (const std::optional<std::string> message = read_message()) {
      if (*message == "/exit") return;
      if (*message == "/clear") {
        dialogue_.clear();
      } else if (message->find_first_not_of(" \t\n") != std::string::npos) {
        answer(*message);
        if (arguments_.is_single_turn) return;
      }
    }
    if (is_terminal_) {
      std::fputc('\n', stderr);
    } else if (arguments_.is_single_turn) {
      fail("the input is empty, so there is no message to answer");
    }
  }

 private:
  std::optional<std::string> read_message() const {
    const bool takes_all = arguments_.is_single_turn && !is_terminal_;
    std::optional<std::string> message;
    if (is_terminal_) std::fputs("\n> ", stderr);
    while (std::optional<std::string> line = read_line()) {
      const bool is_marked = !takes_all && line->ends_with('\\');
      if (is_marked) line->pop_back();
      if (message) {
        message->append("\n").append(*line);
      } else {
        message = std::move(line);
      }
      if (message->size() > kMaxConversationBytes)
        fail("a message is above the limit of ", kMaxConversationBytes, " bytes");
      if (!takes_all && is_marked == arguments_.is_multiline) break;
    }
    return message;
  }

  // A person at a terminal can stop a reply, or try another message. A script should hear of both.
  void answer(const std::string& message) {
    if (!is_terminal_ || arguments_.is_single_turn) {
      dialogue_.say(message);
      return;
    }
    const InterruptScope interrupts;
    try {
      dialogue_.say(message);
      console_.end_text();
    } catch (const Cancelled&) {
      console_.end_text();
    } catch (const SystemError&) {
      throw;
    } catch (const Error& error) {
      console_.end_text();
      log("tileq: {}", error.what());
    }
  }

  const ChatArguments& arguments_;
  bool is_terminal_ = os::is_terminal(stdin);
  TextConsole console_;
  Dialogue dialogue_;
};

}  // namespace

void chat(const ChatArguments& arguments) { Talk(arguments).run(); }

}  // namespace tileq::cli
