#include <algorithm>

#include "api/boundary.h"
#include "base/arithmetic.h"
#include "base/parallel.h"
#include "ggml/bundles.h"
#include "quants/encode.h"
#include "quants/engine.h"
#include "quants/foreign.h"
#include "quants/interleaved.h"

using namespace tileq;
using namespace tileq::api;

tileq_status tileq_type_named(const char* name, tileq_type* type) {
  return guarded([&] {
    const Format* foreign = find_foreign_format(given(name, "name"));
    *given(type, "type") = (foreign != nullptr ? *foreign : format_named(name)).gguf_id;
  });
}

const char* tileq_type_name(tileq_type type) {
  const char* name = nullptr;
  guarded([&] { name = format_of(type).name.data(); });
  return name;
}

tileq_status tileq_row_bytes(tileq_type type, int64_t columns, int64_t* bytes) {
  return guarded([&] {
    const Tensor row{"row", &format_of(type), {columns}, {}};
    check_shape(row);
    *given(bytes, "bytes") = row.row_bytes();
  });
}

tileq_status tileq_bundle_rows(tileq_type type, int64_t* rows) {
  return guarded([&] { *given(rows, "rows") = bundle_rows(format_of(type)); });
}

tileq_status tileq_type_for_rows(tileq_type type, int64_t columns, tileq_type* fitting) {
  return guarded([&] {
    if (columns < 1 || columns > kMaxRowWeights)
      fail("a row must have from 1 to ", kMaxRowWeights, " columns, not ", columns);
    const Format& wanted = format_of(type);
    *given(fitting, "fitting") = fitting_format(wanted, columns, engine_for(wanted)).gguf_id;
  });
}

tileq_status tileq_quantize(tileq_type type, int64_t rows, int64_t columns, const float* weights,
                            const float* importance, int32_t effort, int32_t threads, void* out) {
  return guarded([&] {
    const Tensor result{"to quantize", &format_of(type), {columns, rows}, {}};
    if (result.format->is_foreign) fail("tileq cannot encode ", result.format->name);
    check_shape(result);
    check_whole_bundles(result);
    const std::span all(given(weights, "weights"), result.weights());
    auto* bytes = static_cast<uint8_t*>(given(out, "out"));
    const Encoder encoder(plain_rows(*result.format), columns,
                          {effort, std::span(importance, importance == nullptr ? 0 : columns)});
    const int64_t piece =
        round_up(ceil_div(result.rows_per_piece(), 16), bundle_rows(*result.format));
    parallel_for(threads_of(threads), ceil_div(rows, piece), [&](int64_t i) {
      const int64_t first = i * piece;
      const int64_t count = std::min(piece, rows - first);
      uint8_t* place = bytes + first * result.row_bytes();
      encoder.encode(all.subspan(first * columns, count * columns), place, first);
      if (!result.format->is_interleaved()) return;
      const std::vector<uint8_t> plain(place, place + count * result.row_bytes());
      interleave(*result.format, columns, plain, place);
    });
  });
}

tileq_status tileq_decode(const tileq_tensor* tensor, int64_t first_row, int64_t rows, float* out) {
  return guarded([&] {
    const Tensor source = tensor_of(tensor);
    if (first_row < 0 || rows < 0 || rows > source.rows() - first_row) {
      fail("tensor ", source.name, " has ", source.rows(), " rows, so not ", rows, " from ",
           first_row);
    }
    for (int64_t done = 0; done < rows; done += source.rows_per_piece()) {
      std::ranges::copy(
          source.decode(first_row + done, std::min(source.rows_per_piece(), rows - done)),
          given(out, "out") + done * source.columns());
    }
  });
}
