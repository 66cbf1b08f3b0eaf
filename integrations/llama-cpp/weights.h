// The buffer type that holds a model's matrices, each as tileq's panels and in no other form.
#pragma once

#include <ggml-backend.h>
#include <tileq.h>

namespace tileq::plugin {

ggml_backend_buffer_type_t panels_buffer_type(ggml_backend_dev_t device);
bool is_panels(ggml_backend_buffer_type_t type);
// Of a view too.
bool is_in_panels(const ggml_tensor& tensor);

// Whether it is a matrix or a stack that the kernels take, or will be one once it is written.
bool can_multiply(const ggml_tensor& weights);
// Null until it is written.
const tileq_matrix* matrix_of(const ggml_tensor& weights);

}  // namespace tileq::plugin
