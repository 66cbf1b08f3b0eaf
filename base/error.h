#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace tileq {

// A refusal: bad input, or something the system would not give us. The message is for the user.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// One that the same request might not meet again: memory or disk ran out, a device failed, or
// another program changed a file. Finished work is therefore kept.
class SystemError : public Error {
 public:
  using Error::Error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

// Calls `work`, and puts `subject` (a file, a tensor) in front of any refusal.
template <class Work>
decltype(auto) concerning(const std::string& subject, const Work& work) {
  try {
    return work();
  } catch (const SystemError& error) {
    throw SystemError(concat(subject, ": ", error.what()));
  } catch (const Error& error) {
    fail(subject, ": ", error.what());
  }
}

}  // namespace tileq
