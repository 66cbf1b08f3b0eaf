// Apart from its callers, so that no compiler inlines tileq_error and the linker chooses it.
#include "api/message.h"

#include <tileq.h>

#include <array>

char* tileq::api::own_message() {
  thread_local std::array<char, kMessageBytes> message{};
  return message.data();
}

const char* tileq_error() { return tileq::api::own_message(); }
