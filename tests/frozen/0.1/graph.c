/* Builds and runs the first feed-forward block of a llama or Qwen model, from token ids. */
#include <stdio.h>
#include <stdlib.h>
#include <tileq.h>

static void check(tileq_status status) {
  if (status == TILEQ_OK) return;
  fprintf(stderr, "%s\n", tileq_error());
  exit(1);
}

static tileq_node linear(tileq_graph* graph, tileq_node x, const tileq_file* file,
                         const char* name) {
  tileq_tensor matrix;
  check(tileq_file_tensor(file, name, &matrix));
  return tileq_matmul(graph, x, &matrix, NULL);
}

int main(int count, char** words) {
  if (count != 2) {
    fprintf(stderr, "Usage: graph MODEL.gguf\n");
    return 2;
  }
  tileq_file* file;
  tileq_tensor table;
  tileq_tensor gain;
  check(tileq_file_open(words[1], &file));
  check(tileq_file_tensor(file, "token_embd.weight", &table));
  check(tileq_file_tensor(file, "blk.0.ffn_norm.weight", &gain));

  tileq_graph* graph;
  check(tileq_graph_create(&graph));
  const tileq_node x = tileq_embed(graph, &table, 0);
  const tileq_node normed = tileq_norm(graph, x, &gain, NULL, 1e-5F, 0);
  const tileq_node gate = linear(graph, normed, file, "blk.0.ffn_gate.weight");
  const tileq_node up = linear(graph, normed, file, "blk.0.ffn_up.weight");
  tileq_add(graph, x, linear(graph, tileq_swiglu(graph, gate, up), file, "blk.0.ffn_down.weight"));

  enum { kTokens = 3 };
  tileq_program* program;
  check(tileq_program_create(graph, kTokens, kTokens, kTokens, 0, 0, &program));
  tileq_graph_free(graph);
  tileq_file_free(file);

  const int32_t tokens[kTokens] = {1, 2, 3};
  const tileq_batch batch = {.count = kTokens, .tokens = tokens};
  const float* result;
  int64_t floats;
  check(tileq_program_run(program, &batch, &result, &floats));
  for (int t = 0; t < kTokens; ++t) {
    const float* row = result + t * (floats / kTokens);
    printf("token %d: %.4f %.4f ...\n", (int)tokens[t], row[0], row[1]);
  }
  tileq_program_free(program);
  return 0;
}
