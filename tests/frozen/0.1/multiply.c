/* Multiplies a matrix from a GGUF file by one row of activations, and checks the result against the
 * decoded weights. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <tileq.h>

static void check(tileq_status status) {
  if (status == TILEQ_OK) return;
  fprintf(stderr, "%s\n", tileq_error());
  exit(1);
}

int main(int count, char** words) {
  if (count != 3) {
    fprintf(stderr, "Usage: multiply MODEL.gguf blk.0.ffn_up.weight\n");
    return 2;
  }
  tileq_file* file;
  tileq_tensor weights;
  tileq_matrix* matrix;
  check(tileq_file_open(words[1], &file));
  check(tileq_file_tensor(file, words[2], &weights));
  check(tileq_matrix_create(&weights, 0, 0, &matrix));

  const int64_t columns = weights.shape[0];
  const int64_t rows = weights.shape[1];
  float* x = calloc(2 * columns + rows, sizeof(float));
  if (x == NULL) abort();
  float* row = x + columns;
  float* out = row + columns;
  for (int64_t j = 0; j < columns; ++j) x[j] = sinf((float)j);
  const tileq_product product = {.matrix = matrix, .tokens = 1, .x = x, .out = out};
  check(tileq_multiply(&product));

  double error = 0;
  double total = 0;
  for (int64_t r = 0; r < rows; ++r) {
    check(tileq_decode(&weights, r, 1, row));
    double exact = 0;
    for (int64_t j = 0; j < columns; ++j) exact += (double)row[j] * x[j];
    error += (out[r] - exact) * (out[r] - exact);
    total += exact * exact;
  }
  printf("%s: %ld results, off by %.2f%%\n", tileq_type_name(weights.type), (long)rows,
         100 * sqrt(error / total));

  free(x);
  tileq_matrix_free(matrix);
  tileq_file_free(file);
  return 0;
}
