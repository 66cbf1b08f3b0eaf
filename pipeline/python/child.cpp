#include "pipeline/python/child.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <utility>

#include "base/cancel.h"
#include "base/error.h"

namespace tileq::python {
namespace {

constexpr int kChannel = 3;

std::vector<char*> pointers_to(const std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size() + 1);
  for (const std::string& text : texts) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Returns an errno, or 0.
int spawn(pid_t& id, int channel, char* const* words, char* const* environment) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, channel, kChannel);
  for (int stream = 0; stream < kChannel; ++stream)
    posix_spawn_file_actions_addopen(&actions, stream, "/dev/null", O_RDWR, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigaddset(&signals, SIGTERM);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  const int error = posix_spawn(&id, words[0], &actions, &attributes, words, environment);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

bool is_passing(int error) { return error == EAGAIN || error == EINTR; }

}  // namespace

Child::Child(const std::vector<std::string>& words, const std::vector<std::string>& environment)
    : parent_(getpid()) {
  const auto word_pointers = pointers_to(words);
  const auto environment_pointers = pointers_to(environment);
  std::array<int, 2> ends{};
  // Unlike a pipe, a socket can be written to without the risk of SIGPIPE.
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw SystemError(std::strerror(errno));
  const int error = spawn(id_, ends[1], word_pointers.data(), environment_pointers.data());
  close(ends[1]);
  if (error != 0) {
    close(ends[0]);
    fail(std::strerror(error));
  }
  socket_ = ends[0];
}

Child::~Child() {
  stop();
  close(socket_);
}

bool Child::is_ours() const { return getpid() == parent_; }

void Child::wait_for(short events) const {
  constexpr int kCancelMilliseconds = 50;
  pollfd watched{socket_, events, 0};
  do {
    check_cancelled();
  } while (poll(&watched, 1, kCancelMilliseconds) <= 0);
}

void Child::send(std::string_view bytes) {
  while (!bytes.empty()) {
    wait_for(POLLOUT);
    const ssize_t count = ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count < 0 && !is_passing(errno)) return;
    if (count > 0) bytes.remove_prefix(count);
  }
}

std::optional<std::string> Child::receive_line() {
  size_t end = received_.find('\n');
  for (std::array<char, 1 << 16> piece; end == std::string::npos;) {
    wait_for(POLLIN);
    const ssize_t count = recv(socket_, piece.data(), piece.size(), MSG_DONTWAIT);
    if (count < 0 && is_passing(errno)) continue;
    if (count <= 0) return {};
    received_.append(piece.data(), count);
    end = received_.find('\n', received_.size() - count);
  }
  std::string line = received_.substr(0, end);
  received_.erase(0, end + 1);
  return line;
}

int Child::stop() {
  constexpr int kGraceMilliseconds = 2000;
  const pid_t id = std::exchange(id_, 0);
  if (id == 0 || !is_ours()) return 0;
  int status = 0;
  // If the host has collected it, its id may be another process's by now.
  if (waitpid(id, &status, WNOHANG) == 0) {
    kill(id, SIGTERM);
    pollfd hang_up{socket_, POLLRDHUP, 0};
    poll(&hang_up, 1, kGraceMilliseconds);
    if (waitpid(id, &status, WNOHANG) == 0) {
      kill(id, SIGKILL);
      while (waitpid(id, &status, 0) < 0 && errno == EINTR) {
      }
    }
  }
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

}  // namespace tileq::python
