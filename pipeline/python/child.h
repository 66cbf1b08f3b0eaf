// The one place where the libraries start a process.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "pipeline/os/os.h"

namespace tileq::python {

// A program that exchanges lines with us on its descriptor 3. Its standard streams are /dev/null,
// and the terminal's signals pass it by. It is ended when this is destroyed.
class Child {
 public:
  // The first word is the program's path. Refuses if that cannot be run.
  Child(const std::vector<std::string>& words, const std::vector<std::string>& environment);
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  // False after a fork, where the child is another process's.
  bool is_ours() const;

  // These notice a cancel. If the child has ended, sending does nothing and receiving gives none.
  void send(std::string_view bytes);
  std::optional<std::string> receive_line();

  // Ends it, and returns the signal that it died of, or 0.
  int stop();

 private:
  os::Child process_;
  std::string received_;
};

}  // namespace tileq::python
