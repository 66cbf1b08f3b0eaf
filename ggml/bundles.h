// Tensors of the interleaved formats, as plain rows and back.
//
// Such a tensor's read_rows gives the bytes that lie at that place in a file, so they can be copied
// and hashed in any pieces. Whatever looks into a row, or moves one, takes deinterleaved() first.
#pragma once

#include "ggml/tensor.h"

namespace tileq {

// Whether each matrix's rows are. A tensor that fails this can only be listed and copied.
bool has_whole_bundles(const Tensor& tensor);
void check_whole_bundles(const Tensor& tensor);

// Both convert rows as they are read, and refuse a tensor without whole bundles. Where the format
// is not interleaved, they give the tensor as it is.
Tensor deinterleaved(const Tensor& tensor);
// `plain` has the format plain_rows(format). A read takes whole bundles of it.
Tensor interleaved(const Tensor& plain, const Format& format);

}  // namespace tileq
