#include "tools/cli/common.h"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/mapped_file.h"
#include "models/text/text.h"
#include "pipeline/os/os.h"
#include "tools/cli/process.h"

namespace tileq::cli {

namespace {

bool is_silent = false;

}  // namespace

void fall_silent() { is_silent = true; }

void log_error(std::string_view line) { std::fputs((printable(line) + "\n").c_str(), stderr); }

void log_line(std::string_view line) {
  if (!is_silent) log_error(line);
}

void print(std::string_view text) {
  if (is_silent) return;
  MappedFile::check_all_unchanged();
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw SystemError(std::string("cannot write the results: ") + std::strerror(errno));
  }
}

void print_results(const std::string& output, const Table& table,
                   const nlohmann::ordered_json& records) {
  if (output == "md") print(table.markdown());
  if (output == "csv") print(to_csv(records));
  if (output == "json") print(to_json(records));
  if (output == "jsonl") {
    for (const auto& record : records) print(to_json(record, -1));
  }
}

std::string estimate_line(const Estimate& estimate) {
  return "The job " + estimate_text(estimate) + "\n";
}

ProgressBar::ProgressBar(int64_t done_at_start)
    : done_at_start_(done_at_start), terminal_(os::is_terminal(stderr)) {}

void ProgressBar::end_line() {
  if (std::exchange(is_line_open_, false)) std::fputc('\n', stderr);
}

void ProgressBar::show(int64_t done, int64_t total, std::optional<double> seconds_left) {
  constexpr int kWidth = 40;
  if (is_silent || (done == done_at_start_ && !seconds_left)) return;
  const double seconds = watch_.seconds();
  if (seconds < 1 && done < total) return;  // The first steps tell too little.
  const auto steps_left = static_cast<double>(total - done);
  const double left = steps_left == 0
                          ? 0
                          : seconds_left.value_or(seconds * steps_left /
                                                  static_cast<double>(done - done_at_start_));
  const double fraction =
      seconds_left ? seconds / (seconds + left) : 1 - steps_left / static_cast<double>(total);
  const int percent = steps_left == 0 ? 100 : std::min(99, static_cast<int>(100 * fraction));
  const int step = terminal_ ? 1 : 10;
  if (percent / step <= shown_percent_ / step) return;
  shown_percent_ = percent;
  const std::string line =
      fmt::format("[{:<{}}] {:3}%  {}, {} to go", std::string(percent * kWidth / 100, '#'), kWidth,
                  percent, duration_text(seconds), duration_text(left));
  std::fputs((terminal_ ? fmt::format("\r{:<76}", line) : line + "\n").c_str(), stderr);
  is_line_open_ = terminal_;
}

void Console::log(const std::string& line) {
  if (bar_) bar_->end_line();
  log_line(line);
}

void Console::advance(const Progress& progress) {
  // These show in what they print.
  if (progress.stage == Stage::kGenerating || progress.stage == Stage::kScoring ||
      (progress.stage == Stage::kCollecting && progress.loss.count() > 0)) {
    return;
  }
  if (!bar_) bar_.emplace(progress.done);
  bar_->show(progress.done, progress.total, progress.seconds_left);
}

void Console::set_rescue(const Rescue& rescue) { on_stop(rescue); }

void TextConsole::output(std::string_view text) {
  print(printable(text, "\n\t"));
  is_text_open_ = true;
}

void TextConsole::finish(Stage stage) {
  Console::finish(stage);
  if (stage == Stage::kGenerating) print("\n");
  is_text_open_ = false;
}

void TextConsole::end_text() {
  if (is_text_open_) finish(Stage::kGenerating);
}

}  // namespace tileq::cli
