// What crosses between C and the library.
#pragma once

#include <tileq.h>

#include "base/error.h"
#include "ggml/backend.h"

namespace tileq::api {

// To be called while handling an exception. It keeps the message for tileq_error.
tileq_status status_of_exception() noexcept;

template <class Work>
tileq_status guarded(const Work& work) noexcept {
  try {
    work();
    return TILEQ_OK;
  } catch (...) {
    return status_of_exception();
  }
}

// Refuses null.
template <class T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) fail('`', name, "` is NULL");
  return pointer;
}

// Sets `*out` to a new handle, or on failure to null.
template <class Handle, class Make>
tileq_status created(Handle** out, const Make& make) noexcept {
  return guarded([&] {
    *given(out, "the place for the handle") = nullptr;
    *out = make().release();
  });
}

// A foreign one too.
const Format& format_of(tileq_type type);
// It borrows the bytes. Refuses a view whose fields disagree.
Tensor tensor_of(const tileq_tensor* view);
// Of a tensor that is in place, and that outlives it.
tileq_tensor view_of(const Tensor& tensor);

int threads_of(int32_t threads);

struct Flags {
  explicit Flags(uint32_t bits);

  Precision precision;
  bool borrow;
  bool cuda;
};

}  // namespace tileq::api
