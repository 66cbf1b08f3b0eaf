// The work of running a part, for a Forecast.
#pragma once

#include "ggml/backend.h"
#include "pipeline/sweep/batches.h"
#include "pipeline/sweep/forecast.h"
#include "pipeline/sweep/parts.h"

namespace tileq {

// How many rows each of the part's matrices meets in a chunk, on average.
double rows_per_chunk(const GraphPart& part, const TextBatches& text);
// For one chunk. Those of experts count for more, since each meets few tokens at a time.
double multiply_adds(const GraphPart& part, const TextBatches& text);

// Their samples keep references to all the arguments.
Work loading_work(const GraphPart& part, const Backend& backend);
Work running_work(const GraphPart& part, const TextBatches& text, const Backend& backend,
                  int64_t chunks);

// The seconds for each byte that is read, from a stretch of the tensor.
double reading_rate(const Tensor& tensor);
// The seconds for each multiply-add, in batches of so many tokens, of a matrix like this one.
double product_rate(const Tensor& matrix, int64_t tokens, const Backend& backend);
// Null if the part multiplies by none.
const Tensor* largest_matrix(const GraphPart& part);

}  // namespace tileq
