#include "api/boundary.h"

#include <omp.h>

#include <algorithm>
#include <cstdio>

#include "api/message.h"
#include "base/parallel.h"
#include "quants/foreign.h"

namespace tileq::api {
namespace {

// libtileq and libtileq-models each have a message, and in a program with both, tileq_error() is
// that of the one that was linked first. So the text also goes to wherever that function points.
tileq_status reported(tileq_status status, const char* text) {
  for (char* message : {own_message(), const_cast<char*>(tileq_error())})
    std::snprintf(message, kMessageBytes, "%s", text);
  return status;
}

}  // namespace

tileq_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const Cancelled&) {
    return reported(TILEQ_CANCELLED, Cancelled().what());
  } catch (const UsageError& error) {
    return reported(TILEQ_BAD_OPTION, error.what());
  } catch (const Error& error) {
    return reported(TILEQ_REFUSED, error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    return reported(TILEQ_REFUSED, error.what());
  } catch (const std::bad_alloc&) {
    return reported(TILEQ_REFUSED, "there is not enough memory");
  } catch (const std::exception& error) {
    return reported(TILEQ_INTERNAL, error.what());
  } catch (...) {
    return reported(TILEQ_INTERNAL, "an unknown exception was thrown");
  }
}

const Format& format_of(tileq_type type) {
  const Format* format = find_any_format(type);
  if (format == nullptr) fail("the type id ", type, " is unknown");
  return *format;
}

Tensor tensor_of(const tileq_tensor* view) {
  const std::string name = given(view, "tensor")->name == nullptr ? "(unnamed)" : view->name;
  if (view->rank < 0 || view->rank > kMaxRank) {
    fail("tensor ", name, ": its rank is ", view->rank, ", but must be from 0 to ", kMaxRank);
  }
  Tensor tensor{name, &format_of(view->type), {view->shape, view->shape + view->rank}, {}};
  check_shape(tensor);
  if (view->bytes != tensor.bytes()) {
    fail("tensor ", name, ": ", shape_text(tensor.shape), " of ", tensor.format->name, " needs ",
         tensor.bytes(), " bytes, not ", view->bytes);
  }
  if (view->column_order != nullptr) {
    const bool is_for_each = tensor.matrices() > 1 && *view->column_order == TILEQ_ORDER_FOR_EACH;
    const int32_t* order = view->column_order + (is_for_each ? 1 : 0);
    tensor.column_order.assign(order,
                               order + tensor.columns() * (is_for_each ? tensor.matrices() : 1));
    check_shape(tensor);
  }
  MappedFile::check_unchanged_at(view->data);
  tensor.read_rows =
      BorrowedRows{static_cast<const uint8_t*>(given(view->data, "data")), tensor.row_bytes()};
  return tensor;
}

tileq_tensor view_of(const Tensor& tensor) {
  tileq_tensor view{tensor.name.c_str(),
                    tensor.format->gguf_id,
                    static_cast<int32_t>(tensor.shape.size()),
                    {1, 1, 1, 1},
                    tensor.in_place(),
                    tensor.bytes(),
                    tensor.column_order.empty() ? nullptr : tensor.column_order.data()};
  std::ranges::copy(tensor.shape, view.shape);
  return view;
}

int threads_of(int32_t threads) {
  if (threads == 0) return default_threads();
  check_threads(threads);
  return threads;
}

Flags::Flags(uint32_t bits)
    : precision((bits & TILEQ_EXACT) != 0 ? Precision::kExact : Precision::kFast),
      borrow((bits & TILEQ_BORROW) != 0),
      cuda((bits & TILEQ_CUDA) != 0) {
  if (bits > (TILEQ_EXACT | TILEQ_BORROW | TILEQ_CUDA)) fail("the flags ", bits, " are unknown");
  if (borrow && cuda) fail("a GPU cannot borrow weights, since it needs them in its own layout");
}

}  // namespace tileq::api

const char* tileq_version() { return TILEQ_VERSION; }

void tileq_release_threads() { omp_pause_resource_all(omp_pause_soft); }
