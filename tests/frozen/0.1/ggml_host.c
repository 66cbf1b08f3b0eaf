/* Runs IQ4_K matmuls as custom ops of the real ggml, on its threads, and times them beside tileq's
 * own threads. A product is two ops, since ggml puts a barrier between nodes. */
#include <ggml-cpu.h>
#include <ggml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tileq.h>

/* Together the matrices outgrow the cache, as a model's do. */
enum { kSize = 4096, kMatrices = 16, kRounds = 31 };

static void check(tileq_status status) {
  if (status == TILEQ_OK) return;
  fprintf(stderr, "%s\n", tileq_error());
  exit(1);
}

/* ---- What an engine needs ---- */

static tileq_product product_of(const tileq_matrix* matrix, const struct ggml_tensor* x,
                                const struct ggml_tensor* workspace, void* out, int threads) {
  const tileq_product product = {matrix,  x->ne[1],        x->data,         out,
                                 threads, workspace->data, workspace->ne[0]};
  return product;
}

/* Its result is the workspace. This step writes nothing to `out`. */
static void quantize_op(struct ggml_tensor* workspace, int thread, int threads, void* matrix) {
  const tileq_product product =
      product_of(matrix, workspace->src[0], workspace, workspace->data, threads);
  check(tileq_step_quantize(&product, thread));
}

static void multiply_op(struct ggml_tensor* out, int thread, int threads, void* matrix) {
  const tileq_product product = product_of(matrix, out->src[0], out->src[1], out->data, threads);
  check(tileq_step_multiply(&product, thread));
}

static struct ggml_tensor* matmul(struct ggml_context* context, tileq_matrix* matrix, int64_t rows,
                                  struct ggml_tensor* x, int threads) {
  int64_t bytes;
  check(tileq_workspace_bytes(matrix, x->ne[1], threads, &bytes));
  struct ggml_tensor* inputs[2] = {x, NULL};
  inputs[1] = ggml_custom_4d(context, GGML_TYPE_I8, bytes, 1, 1, 1, inputs, 1, quantize_op,
                             GGML_N_TASKS_MAX, matrix);
  return ggml_custom_4d(context, GGML_TYPE_F32, rows, x->ne[1], 1, 1, inputs, 2, multiply_op,
                        GGML_N_TASKS_MAX, matrix);
}

/* ---- The comparison ---- */

static void fill(float* values, int64_t count) {
  uint32_t state = 1;
  for (int64_t i = 0; i < count; ++i) {
    state = state * 1664525 + 1013904223;
    values[i] = ((float)(state >> 8) / (1 << 24) - 0.5F) / 18; /* Products then keep their size. */
  }
}

static void make_matrices(struct ggml_context* context, tileq_matrix** matrices) {
  tileq_tensor weights = {.rank = 2, .shape = {kSize, kSize}};
  check(tileq_type_named("IQ4_K", &weights.type));
  check(tileq_row_bytes(weights.type, kSize, &weights.bytes));
  weights.bytes *= kSize;
  float* floats = ggml_new_tensor_2d(context, GGML_TYPE_F32, kSize, kSize)->data;
  void* bytes = ggml_new_tensor_1d(context, GGML_TYPE_I8, weights.bytes)->data;
  fill(floats, (int64_t)kSize * kSize);
  check(tileq_quantize(weights.type, kSize, kSize, floats, NULL, 0, 0, bytes));
  weights.data = bytes;
  for (int i = 0; i < kMatrices; ++i) check(tileq_matrix_create(&weights, 0, 0, &matrices[i]));
}

static int ascending(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

static double median(double* samples, int count) {
  qsort(samples, count, sizeof(double), ascending);
  return samples[count / 2];
}

/* Both sides run one chain of products through the same memory. Returns whether they agree. */
static int compare(struct ggml_context* context, tileq_matrix** matrices, int64_t tokens,
                   int threads, int rounds) {
  struct ggml_tensor* chain[kMatrices + 1] = {
      ggml_new_tensor_2d(context, GGML_TYPE_F32, kSize, tokens)};
  fill(chain[0]->data, kSize * tokens);
  for (int i = 0; i < kMatrices; ++i)
    chain[i + 1] = matmul(context, matrices[i], kSize, chain[i], threads);
  struct ggml_tensor* result = chain[kMatrices];
  struct ggml_tensor* hosted = ggml_dup_tensor(context, result);
  struct ggml_cgraph* graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, result);
  struct ggml_cplan plan = ggml_graph_plan(graph, threads, NULL);

  double speeds[2][kRounds];
  const double operations = 2.0 * kMatrices * kSize * kSize * (double)tokens;
  int same = 1;
  for (int round = 0; round < rounds; ++round) {
    int64_t start = ggml_time_us();
    same &= ggml_graph_compute(graph, &plan) == GGML_STATUS_SUCCESS;
    speeds[0][round] = operations / 1e3 / (double)(ggml_time_us() - start);
    memcpy(hosted->data, result->data, ggml_nbytes(result));
    memset(result->data, 0, ggml_nbytes(result));

    start = ggml_time_us();
    for (int i = 0; i < kMatrices; ++i) {
      const tileq_product product =
          product_of(matrices[i], chain[i], chain[i + 1]->src[1], chain[i + 1]->data, threads);
      check(tileq_multiply(&product));
    }
    speeds[1][round] = operations / 1e3 / (double)(ggml_time_us() - start);
    same &= memcmp(hosted->data, result->data, ggml_nbytes(result)) == 0;
  }
  const double theirs = median(speeds[0], rounds);
  const double ours = median(speeds[1], rounds);
  printf("| %ld | %.1f | %.1f | %.3f | %s |\n", (long)tokens, theirs, ours, theirs / ours,
         same ? "same" : "DIFFERENT");
  return same;
}

int main(int count, char** words) {
  const int threads = count > 1 ? (int)strtol(words[1], NULL, 10) : 2;
  const int rounds = count > 2 ? (int)strtol(words[2], NULL, 10) : 9;
  if (threads < 1 || threads > 64 || rounds < 1 || rounds > kRounds) {
    fprintf(stderr, "Usage: ggml_host [THREADS [ROUNDS]], with at most 64 and %d\n", kRounds);
    return 2;
  }
  const struct ggml_init_params settings = {(size_t)2 << 30, NULL, false};
  struct ggml_context* context = ggml_init(settings);
  tileq_matrix* matrices[kMatrices];
  make_matrices(context, matrices);

  printf(
      "| tokens | on ggml's threads, GOP/s | on tileq's | ratio | results "
      "|\n|--:|--:|--:|--:|---|\n");
  const int64_t token_counts[] = {1, 16, 512};
  int same = 1;
  for (int i = 0; i < 3; ++i) same &= compare(context, matrices, token_counts[i], threads, rounds);
  for (int i = 0; i < kMatrices; ++i) tileq_matrix_free(matrices[i]);
  ggml_free(context);
  return same ? 0 : 1;
}
