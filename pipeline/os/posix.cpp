// For Linux and macOS. The branches for macOS have never been compiled or run.
#include "pipeline/os/os.h"

#include <fcntl.h>
#include <poll.h>
#include <semaphore.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#elif defined(__APPLE__)
#include <crt_externs.h>
#include <mach-o/dyld.h>
#include <malloc/malloc.h>
#endif

#include <array>
#include <cerrno>
#include <csignal>
#include <utility>

#include "base/error.h"

namespace tileq::os {
namespace {

constexpr int kChannel = 3;

// Where the first is missing, a socket's option does its work. The second only adds to POLLHUP.
#ifdef MSG_NOSIGNAL
constexpr int kWithoutSigpipe = MSG_NOSIGNAL;
#else
constexpr int kWithoutSigpipe = 0;
#endif
#ifdef POLLRDHUP
constexpr short kHangUp = POLLRDHUP;
#else
constexpr short kHangUp = POLLHUP;
#endif

std::vector<char*> pointers_to(const std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size() + 1);
  for (const std::string& text : texts) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Unlike a pipe, a socket can be written to without the risk of SIGPIPE.
std::array<int, 2> socket_pair() {
  std::array<int, 2> ends{};
#ifdef SOCK_CLOEXEC
  const int result = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
#else
  const int result = socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data());
  for (size_t i = 0; result == 0 && i < ends.size(); ++i) fcntl(ends[i], F_SETFD, FD_CLOEXEC);
#endif
  if (result != 0) throw SystemError(describe(errno));
#ifdef SO_NOSIGPIPE
  const int on = 1;
  setsockopt(ends[0], SOL_SOCKET, SO_NOSIGPIPE, &on, sizeof(on));
#endif
  return ends;
}

Fault spawn(pid_t& id, int channel, char* const* words, char* const* environment) {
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
  const Fault fault = posix_spawn(&id, words[0], &actions, &attributes, words, environment);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return fault;
}

bool becomes_ready(const Child& child, short events, int milliseconds) {
  pollfd watched{child.channel, events, 0};
  return poll(&watched, 1, milliseconds) > 0;
}

bool is_passing(Fault fault) { return fault == EAGAIN || fault == EINTR; }

#ifdef __linux__
sem_t wakeup;
#else
std::array<int, 2> wakeup;  // macOS has no semaphores without names.
#endif

}  // namespace

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#elif defined(__APPLE__)
  malloc_zone_pressure_relief(nullptr, 0);
#endif
}

std::optional<Path> own_program() {
#ifdef __APPLE__
  std::array<char, 4096> name{};
  uint32_t bytes = name.size();
  if (_NSGetExecutablePath(name.data(), &bytes) != 0) return {};
  std::error_code error;
  const Path path = std::filesystem::canonical(name.data(), error);
  return error ? std::nullopt : std::optional(path);
#else
  return link_target("/proc/self/exe");
#endif
}

std::vector<std::string> environment() {
#ifdef __APPLE__
  char** entry = *_NSGetEnviron();  // A library there cannot name `environ`.
#else
  char** entry = environ;
#endif
  std::vector<std::string> entries;
  for (; entry != nullptr && *entry != nullptr; ++entry) entries.emplace_back(*entry);
  return entries;
}

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

void fill_closed_streams() {
  for (int descriptor = 0; descriptor <= STDERR_FILENO; ++descriptor) {
    if (fcntl(descriptor, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
}

void catch_ending_signals(void (*handler)(int signal)) {
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit is then an error like any other.
  for (const int signal :
       {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGALRM, SIGXCPU, SIGUSR1, SIGUSR2, SIGBUS}) {
    // Under nohup, for one, the caller has asked us to carry on.
    if (std::signal(signal, handler) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
}

#ifdef __linux__

void prepare_waking() { sem_init(&wakeup, 0, 0); }

void wake() { sem_post(&wakeup); }

void wait_until_woken() {
  while (sem_wait(&wakeup) != 0) {
  }
}

#else

void prepare_waking() { wakeup = socket_pair(); }

void wake() { send(wakeup[0], "!", 1, 0); }

void wait_until_woken() {
  for (char byte = 0; recv(wakeup[1], &byte, 1, 0) != 1;) {
  }
}

#endif

void wait_for_signal() { pause(); }

bool can_execute(const Path& path) { return access(path.c_str(), X_OK) == 0; }

Child start_child(const std::vector<std::string>& words,
                  const std::vector<std::string>& environment) {
  const auto word_pointers = pointers_to(words);
  const auto environment_pointers = pointers_to(environment);
  const std::array<int, 2> ends = socket_pair();
  pid_t id = 0;
  const Fault fault = spawn(id, ends[1], word_pointers.data(), environment_pointers.data());
  close(ends[1]);
  if (fault != 0) {
    close(ends[0]);
    fail(describe(fault));
  }
  return {.parent = getpid(), .id = id, .channel = ends[0]};
}

bool is_parent_of(const Child& child) { return getpid() == child.parent; }

std::optional<size_t> send_to(const Child& child, std::string_view bytes, int milliseconds) {
  if (!becomes_ready(child, POLLOUT, milliseconds)) return 0;
  const ssize_t count =
      send(child.channel, bytes.data(), bytes.size(), kWithoutSigpipe | MSG_DONTWAIT);
  if (count >= 0) return count;
  if (is_passing(errno)) return 0;
  return {};
}

std::optional<size_t> receive_from(const Child& child, std::span<char> bytes, int milliseconds) {
  if (!becomes_ready(child, POLLIN, milliseconds)) return 0;
  const ssize_t count = recv(child.channel, bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (count > 0) return count;
  if (count < 0 && is_passing(errno)) return 0;
  return {};
}

int stop_child(Child& child) {
  constexpr int kGraceMilliseconds = 2000;
  const auto id = static_cast<pid_t>(std::exchange(child.id, 0));
  if (id == 0 || !is_parent_of(child)) return 0;
  int status = 0;
  // If the host has collected it, its id may be another process's by now.
  if (waitpid(id, &status, WNOHANG) == 0) {
    kill(id, SIGTERM);
    becomes_ready(child, kHangUp, kGraceMilliseconds);
    if (waitpid(id, &status, WNOHANG) == 0) {
      kill(id, SIGKILL);
      while (waitpid(id, &status, 0) < 0 && errno == EINTR) {
      }
    }
  }
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

}  // namespace tileq::os
