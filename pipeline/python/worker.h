// Work that a Python library does for us, in a process of its own.
#pragma once

#include <functional>
#include <memory>

#include <nlohmann/json.hpp>

#include "pipeline/python/child.h"

namespace tileq::python {

// The Python that workers run in, unless TILEQ_PYTHON names one. If it is empty, as at first, they
// try the one beside this program, and then the first python3 on the PATH.
void set_interpreter(const std::string& path);

struct WorkerKind {
  std::string task;         // For messages, as in "a chat template".
  std::string requirement;  // As pip takes it.
  // Names and sources, each after those that it imports. The last has the class Worker.
  std::vector<std::pair<std::string, std::string>> modules;
};

class Worker {
 public:
  using OnNotice = std::function<void(const nlohmann::json&)>;

  // If no Python has the requirement, it refuses and says what to install.
  explicit Worker(const WorkerKind& kind);

  // Its result, or its refusal as an Error. Notices, such as progress, may come first.
  nlohmann::json ask(const nlohmann::json& request, const OnNotice& on_notice = {});

  // False once it has been stopped or cancelled, and after a fork. It must then be replaced.
  bool is_alive() const { return child_ && child_->is_ours(); }

 private:
  nlohmann::json exchange(const nlohmann::json& request, const OnNotice& on_notice);

  std::string task_;
  std::unique_ptr<Child> child_;
};

}  // namespace tileq::python
