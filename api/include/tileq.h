/* tileq's C API: formats, matmul, GGUF files and graphs. Each level can be used alone.
 *
 * Errors.    A call that fails returns a status other than TILEQ_OK, and leaves a message for
 *            tileq_error(). Nothing throws, aborts or prints, and nothing has to be set up first.
 * Ownership. Pointers that are passed in are read during the call only, unless it says otherwise.
 *            Each handle has a function that frees it, and that takes NULL too.
 * Paths.     They are UTF-8 on every system. On Linux, any other bytes pass too.
 * Threads.   Calls on different handles may overlap, and so may calls on one `const` handle.
 *            tileq's own threads are OpenMP's, whose runtime exits if the system refuses it one,
 *            and does not survive fork(). With `threads` at 1, or the two steps, none is started.
 */
#ifndef TILEQ_H
#define TILEQ_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif
/* NOLINTBEGIN(modernize-use-using,readability-identifier-naming): this is C. */

typedef enum tileq_status {
  TILEQ_OK = 0,
  TILEQ_REFUSED = 1,  /* Bad input, or memory or a file that the system would not give. */
  TILEQ_INTERNAL = 2, /* A fault in tileq. */
  /* Only the calls of tileq_models.h give these two. */
  TILEQ_CANCELLED = 3,
  TILEQ_BAD_OPTION = 4 /* Options that make no sense, whatever the files hold. */
} tileq_status;

/* Of this thread's latest failure, until its next one. */
const char* tileq_error(void);
/* Such as "0.1.0". */
const char* tileq_version(void);
/* Ends the idle OpenMP threads that this thread has started, so that a child of fork() can start
 * its own. Later calls start them again. */
void tileq_release_threads(void);

/* ---- Formats ------------------------------------------------------------------------------- */

/* A GGUF type id. */
typedef uint32_t tileq_type;

/* Names, such as "IQ4_K", ignore case. */
tileq_status tileq_type_named(const char* name, tileq_type* type);
/* NULL for an unknown id. Some known types can be listed and copied, but not decoded. */
const char* tileq_type_name(tileq_type type);
/* Refuses a row that is not whole blocks. */
tileq_status tileq_row_bytes(tileq_type type, int64_t columns, int64_t* bytes);
/* 1, or 4 or 8 for a type such as IQ4_K_R4, which mixes the bytes of that many rows. A matrix must
 * have a multiple of it to be quantized, decoded or multiplied. TILEQ_BORROW copies such a one. */
tileq_status tileq_bundle_rows(tileq_type type, int64_t* rows);
/* The type itself if it fits such rows, or else the one that `tileq quantize` falls back to. */
tileq_status tileq_type_for_rows(tileq_type type, int64_t columns, tileq_type* fitting);

/* A stack's column_order serves all its matrices, unless it starts with this. An order for each
 * matrix then follows. */
enum { TILEQ_ORDER_FOR_EACH = -1 };

/* A view of weights that lie elsewhere, as GGUF stores them. */
typedef struct tileq_tensor {
  const char* name; /* Only files need one. */
  tileq_type type;
  int32_t rank;
  int64_t shape[4]; /* Row length first. */
  const void* data;
  int64_t bytes;
  const int32_t* column_order; /* NULL, but for GPTQ's act-order: each stored column's true one. */
} tileq_tensor;

/* Writes `rows` times tileq_row_bytes. `importance` is NULL, or has a weight for the error in each
 * column. `effort` is from 0 to 3, and 1 is usual. Here and below, 0 `threads` means all. */
tileq_status tileq_quantize(tileq_type type, int64_t rows, int64_t columns, const float* weights,
                            const float* importance, int32_t effort, int32_t threads, void* out);
tileq_status tileq_decode(const tileq_tensor* tensor, int64_t first_row, int64_t rows, float* out);

/* ---- Matmul -------------------------------------------------------------------------------- */

enum {
  TILEQ_EXACT = 1, /* Multiplies in floats (with AMX, pairs of bf16), and rounds nothing to int8. */
  TILEQ_BORROW = 2,   /* Uses the bytes where they are, so they must outlive the handle. Slower. */
  TILEQ_CUDA = 4,     /* Uploads to the current GPU. No call changes which GPU is current. */
  TILEQ_SENSITIVE = 8 /* Only for a matrix on the CPU: see tileq_sensitive_matmul. */
};

typedef struct tileq_matrix tileq_matrix;

/* Unless it borrows, this repacks the weights into memory of its own. It refuses any that are not
 * finite. */
tileq_status tileq_matrix_create(const tileq_tensor* weights, uint32_t flags, int32_t threads,
                                 tileq_matrix** matrix);
void tileq_matrix_free(tileq_matrix* matrix);
/* Gives rows back as GGUF stores them, so that the caller need not keep a copy. It refuses a matrix
 * on a GPU, and the interleaved and imported types. A stack's rows are counted straight through. */
tileq_status tileq_matrix_read(const tileq_matrix* matrix, int64_t first_row, int64_t rows,
                               int32_t threads, void* out);

/* out[t][r] = dot(x[t], row r). Rows of x and out are dense. Neither may overlap the other or the
 * workspace. Results do not depend on the number of threads. */
typedef struct tileq_product {
  const tileq_matrix* matrix;
  int64_t tokens;
  const float* x;
  float* out;
  int32_t threads; /* For the two steps, the true number. */
  void* workspace; /* Of any alignment and contents. One product uses it at a time. */
  int64_t workspace_bytes;
} tileq_product;

/* Enough for fewer tokens or threads too. */
tileq_status tileq_workspace_bytes(const tileq_matrix* matrix, int64_t tokens, int32_t threads,
                                   int64_t* bytes);

/* On tileq's threads. If the workspace is NULL, the calling thread keeps one until it ends. */
tileq_status tileq_multiply(const tileq_product* product);

/* On the caller's threads. Each `thread` from 0 to threads - 1 quantizes activations, waits at the
 * caller's barrier, and multiplies. The product is whole when all have returned. Neither step
 * waits or allocates, and each product needs both. */
tileq_status tileq_step_quantize(const tileq_product* product, int32_t thread);
tileq_status tileq_step_multiply(const tileq_product* product, int32_t thread);

/* The same for a mixture of experts on the CPU. A stack is a matrix for each expert. Its product
 * has a row of `out` for each of a token's `used` experts, side by side, and needs the workspace of
 * tokens * used tokens. */
tileq_status tileq_stack_create(const tileq_tensor* weights, uint32_t flags, int32_t threads,
                                tileq_matrix** stack);

typedef struct tileq_choices {
  const int32_t* experts; /* -1 is none, and gives a row of zeros. */
  int64_t used;
  int64_t stride;     /* From one token's experts to the next one's: `used` or more. */
  int32_t x_for_each; /* Whether x, like `out`, has a row for each use, and not one for a token. */
} tileq_choices;

tileq_status tileq_multiply_experts(const tileq_product* product, const tileq_choices* choices);
tileq_status tileq_step_quantize_experts(const tileq_product* product, const tileq_choices* choices,
                                         int32_t thread);
tileq_status tileq_step_multiply_experts(const tileq_product* product, const tileq_choices* choices,
                                         int32_t thread);

/* Queues it on a cudaStream_t, and neither waits nor allocates: tileq_matrix_create has loaded the
 * kernels. x, out and the workspace are memory of the matrix's GPU, and the stream is one of its.
 */
tileq_status tileq_multiply_cuda(const tileq_product* product, void* stream);

/* A line for each faster way that a GPU has failed a self-check of since the last call, and so does
 * without. Usually "". Valid until this thread calls it again. */
const char* tileq_cuda_warnings(void);

/* ---- Files --------------------------------------------------------------------------------- */

/* GGUF's kinds of value, under its ids. */
/* clang-format off */
enum {
  TILEQ_U8, TILEQ_I8, TILEQ_U16, TILEQ_I16, TILEQ_U32, TILEQ_I32, TILEQ_F32, TILEQ_BOOL,
  TILEQ_STRING, TILEQ_ARRAY, TILEQ_U64, TILEQ_I64, TILEQ_F64
};
/* clang-format on */

/* `data` points to a number or a one-byte bool, to the `count` bytes of a string, or to the `count`
 * elements of an array. Elements that are strings or arrays are each a tileq_value. */
typedef struct tileq_value {
  int32_t kind;
  int32_t element_kind;
  int64_t count;
  const void* data;
} tileq_value;

typedef struct tileq_file tileq_file;

/* Maps a GGUF file, or all the shards of one, and checks its structure. While it is open, it may be
 * replaced by a rename, but not overwritten in place: tileq then refuses its tensors, and reading
 * what was cut off raises SIGBUS. */
tileq_status tileq_file_open(const char* path, tileq_file** file);
/* An empty one, in memory. */
tileq_status tileq_file_create(tileq_file** file);
void tileq_file_free(tileq_file* file);

/* In the order of the file, and NULL past the last. Valid until a key is set or erased. */
const char* tileq_file_key_name(const tileq_file* file, int64_t index);
/* Valid until that key is set or erased. Numbers are aligned, and a zero byte follows a string. */
tileq_status tileq_file_key(const tileq_file* file, const char* name, tileq_value* value);
/* NULL erases it. Refuses a name or a value that no file could hold. */
tileq_status tileq_file_set_key(tileq_file* file, const char* name, const tileq_value* value);

/* Likewise in order. These names, and the views, are valid until the file is freed. */
const char* tileq_file_tensor_name(const tileq_file* file, int64_t index);
tileq_status tileq_file_tensor(const tileq_file* file, const char* name, tileq_tensor* tensor);
/* The data must outlive the file. */
tileq_status tileq_file_add_tensor(tileq_file* file, const tileq_tensor* tensor);

/* Refuses a tensor that is not finite, or does not match its checksum. */
tileq_status tileq_file_verify(const tileq_file* file);
/* One file, with fresh checksums. It appears only when whole, and may replace the one opened,
 * unless that is a shard. */
tileq_status tileq_file_write(const tileq_file* file, const char* path);

/* ---- Graphs -------------------------------------------------------------------------------- */

typedef struct tileq_graph tileq_graph;
/* A row of floats for each token. The last one added is the graph's result. */
typedef int32_t tileq_node;

tileq_status tileq_graph_create(tileq_graph** graph);
void tileq_graph_free(tileq_graph* graph);

/* Each adds a node. After a failure they all return -1, and tileq_program_create reports it, so one
 * check serves. Tensors' data must last until then or, with TILEQ_BORROW, outlive the program.
 * A `bias` may be NULL. */
tileq_node tileq_input(tileq_graph* graph, int64_t width);
tileq_node tileq_embed(tileq_graph* graph, const tileq_tensor* table, int32_t by_position);
/* An RMS norm, or a layer norm if `centered`, of each piece of a row as long as `gain`. Epsilon
 * must be finite and not negative. */
tileq_node tileq_norm(tileq_graph* graph, tileq_node x, const tileq_tensor* gain,
                      const tileq_tensor* bias, float epsilon, int32_t centered);
tileq_node tileq_matmul(tileq_graph* graph, tileq_node x, const tileq_tensor* matrix,
                        const tileq_tensor* bias);
/* For a router or an output matrix: its weights are never rounded further for speed. */
tileq_node tileq_sensitive_matmul(tileq_graph* graph, tileq_node x, const tileq_tensor* matrix,
                                  const tileq_tensor* bias);
/* These work value by value. A soft cap is cap * tanh(x / cap), for a positive cap. */
tileq_node tileq_scale(tileq_graph* graph, tileq_node x, float factor);
tileq_node tileq_soft_cap(tileq_graph* graph, tileq_node x, float cap);
tileq_node tileq_mul(tileq_graph* graph, tileq_node a, tileq_node b);
tileq_node tileq_add(tileq_graph* graph, tileq_node a, tileq_node b);
tileq_node tileq_gelu(tileq_graph* graph, tileq_node x);
tileq_node tileq_swiglu(tileq_graph* graph, tileq_node gate, tileq_node up);
tileq_node tileq_columns(tileq_graph* graph, tileq_node x, int64_t first, int64_t count);
/* RoPE turns the pairs (2i, 2i + 1) of each head if `adjacent`, and otherwise (i, i + pairs). The
 * frequencies must be finite. A `magnitude`, as LongRoPE and YaRN have, scales what is turned. */
tileq_node tileq_angles(tileq_graph* graph, const float* frequencies, int64_t pairs);
tileq_node tileq_scaled_angles(tileq_graph* graph, const float* frequencies, int64_t pairs,
                               float magnitude);
tileq_node tileq_rope(tileq_graph* graph, tileq_node x, tileq_node angles, int64_t head_size,
                      int32_t adjacent);
/* Causal, with a cache. A `window` of 0 is none. */
tileq_node tileq_attention(tileq_graph* graph, tileq_node queries, tileq_node keys,
                           tileq_node values, int64_t head_size, int64_t window);
/* The scores' `scale` is 1 / sqrt(head_size) if 0, and their `soft_cap` none. `sinks` is NULL, or a
 * logit for each query head that joins its softmax and has no value. */
tileq_node tileq_attention_with(tileq_graph* graph, tileq_node queries, tileq_node keys,
                                tileq_node values, int64_t head_size, int64_t window, float scale,
                                float soft_cap, const tileq_tensor* sinks);
/* A route picks each token's `used` best scores. Its experts' products then lie side by side, and
 * blend sums them by the softmax of those scores. x is one row for all, or a row for each. */
tileq_node tileq_route(tileq_graph* graph, tileq_node scores, int64_t used);
tileq_node tileq_experts(tileq_graph* graph, tileq_node x, tileq_node route,
                         const tileq_tensor* stack);
tileq_node tileq_blend(tileq_graph* graph, tileq_node x, tileq_node route);
/* Your own route: a token's `indices` among `experts`, as floats, and as many `weights`, by which
 * blend sums. An index that names no expert, such as -1, counts as expert 0 with a weight of 0. */
tileq_node tileq_given_route(tileq_graph* graph, tileq_node indices, tileq_node weights,
                             int64_t experts);
/* Keeps the rows of a batch's outputs only. */
tileq_node tileq_output_rows(tileq_graph* graph, tileq_node x);

typedef struct tileq_program tileq_program;

/* Loads the weights, under the flags of a matrix, and plans all memory for up to `batch` tokens at
 * a time, `outputs` among them, and `context` positions. The graph may then be freed. */
tileq_status tileq_program_create(const tileq_graph* graph, int64_t batch, int64_t outputs,
                                  int64_t context, uint32_t flags, int32_t threads,
                                  tileq_program** program);
void tileq_program_free(tileq_program* program);

/* Consecutive tokens of one sequence. If the graph has attention, they continue the sequence or
 * replace it from `position` on. A position beyond the end of the latest batch is refused. */
typedef struct tileq_batch {
  int64_t count;
  int64_t position;      /* Of the first. */
  int64_t outputs;       /* How many of the last pass tileq_output_rows. */
  const int32_t* tokens; /* For tileq_embed. */
  const float* rows;     /* For every tileq_input. */
} tileq_batch;

/* The result is `floats` long, in host memory, and valid until the next run, whose input it may be.
 */
tileq_status tileq_program_run(tileq_program* program, const tileq_batch* batch,
                               const float** result, int64_t* floats);

/* ---- Sequences ----------------------------------------------------------------------------- */

/* Q8_0 has 8 bits, and a scale for each 32 values. Both have the range of a float. */
enum { TILEQ_CACHE_F16, TILEQ_CACHE_Q8_0 };

typedef struct tileq_limits {
  int64_t batch;
  int64_t outputs;
  int64_t context; /* For each sequence. */
  int64_t sequences;
  /* Attention with a window forgets. A sequence can then go back by `rewind` or `batch` positions
   * from the furthest that it has been, or to 0. tileq_program_create sets it to the context. */
  int64_t rewind;
  int32_t key_cache;
  int32_t value_cache;
} tileq_limits;

tileq_status tileq_program_create_with(const tileq_graph* graph, const tileq_limits* limits,
                                       uint32_t flags, int32_t threads, tileq_program** program);
/* Another program over the same weights, flags and number of threads, with sequences of its own.
 * Either may be freed first, and both may run at once. */
tileq_status tileq_program_share(const tileq_program* original, const tileq_limits* limits,
                                 tileq_program** program);

typedef struct tileq_input_rows {
  const float* data;
  int64_t stride; /* In floats, from one token's row to the next. */
} tileq_input_rows;

/* Sequences may be interleaved, but each one's positions follow one another, as in a tileq_batch.
 */
typedef struct tileq_mixed_batch {
  int64_t count;
  const int32_t* sequences; /* Of each token, or NULL for 0. */
  const int32_t* positions; /* Of each token, or NULL for one sequence from 0. */
  const int32_t* tokens;
  int64_t input_count;
  const tileq_input_rows* inputs; /* For each tileq_input, in order. */
  int64_t outputs;
  const int32_t* output_tokens; /* Each output's index in the batch, or NULL for the last ones. */
} tileq_mixed_batch;

/* Writes the result's rows `stride` floats apart, within the `floats` of `out`, and nothing between
 * them. All pointers are to host memory. A batch that is refused changes nothing. */
tileq_status tileq_program_run_mixed(tileq_program* program, const tileq_mixed_batch* batch,
                                     float* out, int64_t stride, int64_t floats);

/* Sequences are numbered from 0. One can be cut to any length from `earliest` on, or to 0. */
tileq_status tileq_sequence_length(const tileq_program* program, int64_t sequence, int64_t* length,
                                   int64_t* earliest);
tileq_status tileq_sequence_cut(tileq_program* program, int64_t sequence, int64_t length);
tileq_status tileq_sequence_copy(tileq_program* program, int64_t from, int64_t to);
/* Sets `bytes` to the size of the saved form, and writes it unless `out` is NULL. */
tileq_status tileq_sequence_save(const tileq_program* program, int64_t sequence, void* out,
                                 int64_t room, int64_t* bytes);
/* Into any program of the same graph, weights and cache types. Refuses damaged bytes. What a window
 * had forgotten stays forgotten. If memory or a device fails, this and a copy leave it empty. */
tileq_status tileq_sequence_load(tileq_program* program, int64_t sequence, const void* data,
                                 int64_t bytes);

/* NOLINTEND(modernize-use-using,readability-identifier-naming) */
#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif

#endif
