#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <stdexcept>
#include <string>

namespace tileq {

// A refusal: bad input, or something the system would not give us. The message is for the user.
// Code that must tell refusals apart catches a subclass, and never reads the message.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;

  // Puts "subject: " in front of the message.
  void add_subject(const std::string& subject);
};

// Options that make no sense, whatever the files hold.
class UsageError : public Error {
 public:
  using Error::Error;
};

// One that the same request might not meet again: memory or disk ran out, a device failed, or
// another program changed a file. Finished work is therefore kept.
class SystemError : public Error {
 public:
  using Error::Error;
};

// The caller asked a long call to stop.
class Cancelled : public SystemError {
 public:
  Cancelled() : SystemError("cancelled") {}
};

// Anything that a stream can print. Erasing its type spares the compiler a function for each
// sequence of types that some message has.
struct MessagePart {
  MessagePart(const char* text);
  template <class T>
  MessagePart(const T& part) : value(static_cast<const void*>(&part)), print(print_as<T>) {}

  template <class T>
  static void print_as(std::ostream& out, const void* erased) {
    out << *static_cast<const T*>(erased);
  }

  const void* value;
  void (*print)(std::ostream& out, const void* value);
};

std::string concat_parts(std::initializer_list<MessagePart> parts);
[[noreturn]] void fail_with_parts(std::initializer_list<MessagePart> parts);

template <class... Parts>
std::string concat(const Parts&... parts) {
  return concat_parts({parts...});
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  fail_with_parts({parts...});
}

// Calls `work`, and puts `subject` (a file, a tensor) in front of any refusal.
template <class Work>
decltype(auto) concerning(const std::string& subject, const Work& work) {
  try {
    return work();
  } catch (Error& error) {
    error.add_subject(subject);
    throw;
  }
}

}  // namespace tileq
