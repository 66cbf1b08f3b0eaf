#pragma once

#include "base/os/os.h"

namespace tileq {

// A new T that lasts until this thread ends, as in `thread_local auto& own = per_thread<T>()`.
// It takes the place of a thread_local with a destructor, whose memory MinGW may free before it
// destroys it.
template <class T>
T& per_thread() {
  auto* object = new T();
  os::at_thread_exit([](void* own) { delete static_cast<T*>(own); }, object);
  return *object;
}

}  // namespace tileq
