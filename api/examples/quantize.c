/* Quantizes a model, showing its progress, and has the result continue a text. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tileq_models.h>

static void check(tileq_status status) {
  if (status == TILEQ_OK) return;
  fprintf(stderr, "%s\n", tileq_error());
  exit(1);
}

static int32_t show(const tileq_event* event, void* user) {
  (void)user;
  if (event->kind == TILEQ_WARNING) fprintf(stderr, "warning: %s\n", event->text);
  if (event->kind == TILEQ_PROGRESS && strcmp(event->text, "writing") == 0)
    fprintf(stderr, "\r%ld%%%s", (long)(100 * event->done / event->total),
            event->done == event->total ? "\n" : "");
  if (event->kind == TILEQ_OUTPUT) fwrite(event->text, 1, (size_t)event->bytes, stdout);
  return 0; /* Anything else cancels. */
}

int main(int count, char** words) {
  if (count != 5) {
    fprintf(stderr, "Usage: quantize MODEL OUT.gguf IQ4_K 'A prompt'\n");
    return 2;
  }
  char in[4200], out[4200], type[64];
  snprintf(in, sizeof in, "in=%s", words[1]);
  snprintf(out, sizeof out, "out=%s", words[2]);
  snprintf(type, sizeof type, "type=%s", words[3]);

  tileq_job* job;
  double bits;
  check(tileq_job_create(show, NULL, &job));
  check(tileq_job_run(job, "quantize", (const char*[]){in, out, type, "effort=2", NULL}));
  check(tileq_job_number(job, "/bits_per_weight", &bits));
  printf("%.2f bits a weight\n%s", bits, words[4]);

  tileq_model* model;
  check(tileq_model_open(job, words[2], NULL, &model));
  check(tileq_model_generate(job, model, words[4], (int64_t)strlen(words[4]),
                             (const char*[]){"n-predict=12", NULL}));
  printf("\n");
  tileq_model_free(model);
  tileq_job_free(job);
  return 0;
}
