#pragma once

#include <cstddef>

namespace tileq::api {

// Fixed, so that running out of memory can be reported too. It may never change, since one library
// writes the message of another.
inline constexpr size_t kMessageBytes = 2048;

// This thread's, in this library.
char* own_message();

}  // namespace tileq::api
