#include "pipeline/python/child.h"

#include <array>

#include "base/cancel.h"

namespace tileq::python {
namespace {

constexpr int kCancelMilliseconds = 50;

}  // namespace

Child::Child(const std::vector<std::string>& words, const std::vector<std::string>& environment)
    : process_(os::start_child(words, environment)) {}

Child::~Child() {
  stop();
  os::close(process_.channel);
}

bool Child::is_ours() const { return os::is_parent_of(process_); }

void Child::send(std::string_view bytes) {
  while (!bytes.empty()) {
    check_cancelled();
    const std::optional<size_t> count = os::send_to(process_, bytes, kCancelMilliseconds);
    if (!count) return;
    bytes.remove_prefix(*count);
  }
}

std::optional<std::string> Child::receive_line() {
  size_t end = received_.find('\n');
  for (std::array<char, 1 << 16> piece; end == std::string::npos;) {
    check_cancelled();
    const std::optional<size_t> count = os::receive_from(process_, piece, kCancelMilliseconds);
    if (!count) return {};
    received_.append(piece.data(), *count);
    end = received_.find('\n', received_.size() - *count);
  }
  std::string line = received_.substr(0, end);
  received_.erase(0, end + 1);
  return line;
}

int Child::stop() { return os::stop_child(process_); }

}  // namespace tileq::python
