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

/* GGUF's name for the architecture of a Hugging Face model_type. It is NULL if
 * tileq does not convert that type, and is otherwise never freed. */
tileq_status tileq_architecture_for(const char* model_type, const char** architecture);

/* Sets `*paired` to 1 if rows 2i and 2i + 1 of each head of attn_q and attn_k are, in files of that
 * architecture, rows i and i + half in transformers, and to 0 if their order is the same. Refuses
 * an architecture that tileq does not know. */
tileq_status tileq_architecture_pairs_rows(const char* architecture, int32_t* paired);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
