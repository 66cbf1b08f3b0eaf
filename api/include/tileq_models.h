/* tileq's C API for whole models. It follows the rules at the top of tileq.h. */
#ifndef TILEQ_MODELS_H
#define TILEQ_MODELS_H

#include "tileq.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* The type that `tileq quantize` gives a matrix of that GGUF name in this model, under a type or a
 * preset such as "Q4_K_M". The file need hold only the model's keys, embeddings and output matrix.
 */
tileq_status tileq_file_mixed_type(const tileq_file* file, const char* preset, const char* name,
                                   int64_t columns, tileq_type* type);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
