#include "tools/cli/common.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/mapped_file.h"
#include "models/text/text.h"
#include "tools/cli/process.h"

namespace tileq::cli {

void log_line(std::string_view line) { std::fputs((printable(line) + "\n").c_str(), stderr); }

void print(std::string_view text) {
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

ProgressBar::ProgressBar(int64_t total) : total_(total), terminal_(isatty(STDERR_FILENO) != 0) {}

void ProgressBar::end_line() {
  if (std::exchange(is_line_open_, false)) std::fputc('\n', stderr);
}

void ProgressBar::show(int64_t done) {
  constexpr int kWidth = 40;
  const double fraction = static_cast<double>(done) / static_cast<double>(total_);
  const auto percent = static_cast<int>(100 * fraction);
  const int step = terminal_ ? 1 : 10;
  if (percent / step == shown_percent_ / step) return;
  shown_percent_ = percent;
  const double seconds = watch_.seconds();
  const std::string line = fmt::format("[{:<{}}] {:3}%  {:.0f} s, {:.0f} s to go",
                                       std::string(percent * kWidth / 100, '#'), kWidth, percent,
                                       seconds, seconds / fraction - seconds);
  std::fputs((terminal_ ? fmt::format("\r{:<76}", line) : line + "\n").c_str(), stderr);
  is_line_open_ = terminal_;
}

void Console::log(const std::string& line) {
  if (bar_) bar_->end_line();
  log_line(line);
}

void Console::advance(const Progress& progress) {
  if (progress.stage != Stage::kMeasuring && progress.stage != Stage::kWriting &&
      progress.stage != Stage::kComparing && progress.stage != Stage::kDownloading) {
    return;  // The others show in what they print.
  }
  if (!bar_) bar_.emplace(progress.total);
  if (progress.done > 0) bar_->show(progress.done);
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
