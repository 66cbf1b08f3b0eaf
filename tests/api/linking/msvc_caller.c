/* Calls the DLL with MSVC's ABI. It uses no C library, since MSVC's cannot be had on Linux.
 * Its exit status is 42 if all is well. */
#include <tileq.h>

enum { kColumns = 32 };

int start(void) {
  static float ones[kColumns];
  static float out[1];
  static tileq_tensor weights = {"w", 0, 2, {kColumns, 1, 1, 1}, ones, sizeof(ones), 0};
  static tileq_product product = {0, 1, ones, out, 1, 0, 0};
  tileq_matrix* matrix = 0;
  for (int i = 0; i < kColumns; ++i) ones[i] = 1;
  if (tileq_matrix_create(&weights, 0, 1, &matrix) != TILEQ_OK) return 1;
  product.matrix = matrix;
  if (tileq_multiply(&product) != TILEQ_OK || out[0] != kColumns) return 2;
  tileq_matrix_free(matrix);

  /* The DLL throws and catches within itself. */
  tileq_file* file = 0;
  if (tileq_file_open("absent.gguf", &file) != TILEQ_REFUSED || *tileq_error() == 0) return 3;
  return 42;
}
