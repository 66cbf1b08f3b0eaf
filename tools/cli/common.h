// Where the commands' results, logs and progress go.
#pragma once

#include <fmt/format.h>

#include <optional>
#include <string_view>

#include "pipeline/monitor.h"
#include "pipeline/sweep/forecast.h"
#include "tools/report/table.h"

namespace tileq::cli {

// The ranks after the first print nothing but their errors, and those through log_error.
void fall_silent();
void log_error(std::string_view line);

// One line on stderr, made safe for a terminal.
void log_line(std::string_view line);

template <class... Parts>
void log(fmt::format_string<Parts...> format, Parts&&... parts) {
  log_line(fmt::format(format, std::forward<Parts>(parts)...));
}

// To stdout, at once. Refuses if it cannot be written, or if an input has changed since it was
// opened, which puts any result in doubt.
void print(std::string_view text);

// As `output` names: md for the table, or csv, json or jsonl for the records.
void print_results(const std::string& output, const Table& table,
                   const nlohmann::ordered_json& records);

std::string estimate_line(const Estimate& estimate);

// A bar on a terminal, and a line for every tenth in a log.
class ProgressBar {
 public:
  explicit ProgressBar(int64_t done_at_start);
  ~ProgressBar() { end_line(); }
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  // Without `seconds_left`, each step is taken to last as long as those so far.
  void show(int64_t done, int64_t total, std::optional<double> seconds_left = {});
  // So that other text can follow.
  void end_line();

 private:
  int64_t done_at_start_;
  bool terminal_;
  bool is_line_open_ = false;
  int shown_percent_ = 0;
  Stopwatch watch_;
};

// Puts a job's log and progress bars on stderr, and has a signal rescue its work.
class Console : public Monitor {
 public:
  void log(const std::string& line) override;
  void warn(const std::string& sentence) override { log("warning: " + sentence); }
  void advance(const Progress& progress) override;
  void finish(Stage /*stage*/) override { bar_.reset(); }
  void set_rescue(const Rescue& rescue) override;

 private:
  std::optional<ProgressBar> bar_;
};

// Also prints generated text as it comes, made safe for a terminal.
class TextConsole : public Console {
 public:
  void output(std::string_view text) override;
  void finish(Stage stage) override;
  // Ends the line of a text that was broken off.
  void end_text();

 private:
  bool is_text_open_ = false;
};

}  // namespace tileq::cli
