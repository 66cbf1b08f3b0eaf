// What the pipeline and the command ask of the operating system, beyond base/os/os.h. Only
// posix.cpp defines it, so neither builds for Windows.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/os/os.h"

namespace tileq::os {

// ---- This process

// Hands freed memory back to the system.
void trim_heap();
std::optional<Path> own_program();
// As NAME=VALUE.
std::vector<std::string> environment();
bool is_terminal(std::FILE* stream);
// Otherwise the first file to be opened would take the place of a closed standard stream.
void fill_closed_streams();

// ---- Signals

// From now on, each signal that would end the process calls `handler`, unless it is being ignored.
void catch_ending_signals(void (*handler)(int signal));
// The handler may call wake(), which ends another thread's wait. Call prepare_waking() before both.
void prepare_waking();
void wake();
void wait_until_woken();
// The handler may call this too.
void wait_for_signal();

// ---- Child processes

bool can_execute(const Path& path);

struct Child {
  int64_t parent = 0;
  int64_t id = 0;  // Zero once it has been stopped.
  int channel = -1;
};

// The child has the channel's other end as its descriptor 3. Its standard streams are /dev/null,
// and the terminal's signals pass it by. The first word is the program's path. Refuses if that
// cannot be run.
Child start_child(const std::vector<std::string>& words,
                  const std::vector<std::string>& environment);
// False after a fork.
bool is_parent_of(const Child& child);
// Each waits for at most that long, and says how many bytes it moved. None if the child has ended.
std::optional<size_t> send_to(const Child& child, std::string_view bytes, int milliseconds);
std::optional<size_t> receive_from(const Child& child, std::span<char> bytes, int milliseconds);
// Returns the signal that it died of, or 0. The channel stays open.
int stop_child(Child& child);

}  // namespace tileq::os
