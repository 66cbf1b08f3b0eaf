#include "pipeline/python/worker.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <sstream>

#include "base/error.h"
#include "pipeline/os/os.h"
#include "pipeline/python/sources.h"

namespace tileq::python {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Texts = std::vector<std::string>;

std::mutex interpreter_mutex;

std::string& interpreter() {
  static std::string path;
  return path;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// An empty or relative entry would let the current folder supply a program or a module.
Texts absolute_folders(const char* name) {
  Texts folders;
  std::istringstream list(variable(name));
  for (std::string folder; std::getline(list, folder, ':');) {
    if (folder.starts_with('/')) folders.push_back(folder);
  }
  return folders;
}

// The first that can be run, if any.
void add_first(const Texts& folders, const Texts& names, Texts& found) {
  for (const std::string& folder : folders) {
    for (const std::string& name : names) {
      const std::string path = fs::path(folder) / name;
      if (!os::can_execute(path)) continue;
      if (std::ranges::count(found, path) == 0) found.push_back(path);
      return;
    }
  }
}

Texts interpreters() {
  Texts found;
  if (const std::string named = variable("TILEQ_PYTHON"); !named.empty()) {
    if (named.find('/') != std::string::npos) return {named};
    add_first(absolute_folders("PATH"), {named}, found);
    return found;
  }
  if (const std::lock_guard lock(interpreter_mutex); !interpreter().empty()) return {interpreter()};
  // It may be installed into an environment, beside python3. scripts/add-python makes the other.
  if (const auto program = os::own_program())
    add_first({program->parent_path()}, {"tileq-python", "python3"}, found);
  add_first(absolute_folders("PATH"), {"python3"}, found);
  return found;
}

Texts environment() {
  Texts result = {"PYTHONSAFEPATH=1"};
  for (const char* name : {"PATH", "PYTHONPATH"}) {
    if (const Texts folders = absolute_folders(name); !folders.empty())
      result.push_back(fmt::format("{}={}", name, fmt::join(folders, ":")));
  }
  for (const std::string& entry : os::environment()) {
    const std::string name = entry.substr(0, entry.find('='));
    if (name != "PATH" && name != "PYTHONPATH" && name != "PYTHONSAFEPATH") result.push_back(entry);
  }
  return result;
}

}  // namespace

void set_interpreter(const std::string& path) {
  const std::lock_guard lock(interpreter_mutex);
  interpreter() = path;
}

Worker::Worker(const WorkerKind& kind) : task_(kind.task) {
  Texts failures;
  for (const std::string& path : interpreters()) {
    try {
      child_ = std::make_unique<Child>(Texts{path, "-c", kServeSource}, environment());
      ask({{"modules", kind.modules}});
      return;
    } catch (const Cancelled&) {
      throw;
    } catch (const Error& error) {
      failures.push_back(concat(path, ": ", error.what()));
    }
  }
  if (failures.empty()) failures.emplace_back("no Python was found");
  fail(task_, " needs Python 3.10 or later, after `pip install '", kind.requirement,
       "'`. tileq's Python package brings that, and so does scripts/add-python in a checkout. "
       "TILEQ_PYTHON names the Python to use (",
       fmt::format("{}", fmt::join(failures, "; ")), ")");
}

Json Worker::exchange(const Json& request, const OnNotice& on_notice) {
  child_->send(request.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n');
  while (const std::optional<std::string> line = child_->receive_line()) {
    Json message = Json::parse(*line, nullptr, false);
    if (message.contains("result") || message.contains("error")) return message;
    if (!message.is_object()) break;
    if (on_notice) on_notice(message);
  }
  // A worker bounds its time with the timer that sends this.
  if (child_->stop() == SIGPROF) fail(task_, " ran for too long, and was stopped");
  throw SystemError("Python ended without an answer");
}

Json Worker::ask(const Json& request, const OnNotice& on_notice) {
  Json answer;
  try {
    answer = exchange(request, on_notice);
  } catch (...) {
    child_.reset();  // Its answer would otherwise be taken for the next request's.
    throw;
  }
  if (answer.contains("error")) fail(answer["error"].get<std::string>());
  return std::move(answer["result"]);
}

}  // namespace tileq::python
