/* tileq's C API for whole models: what the tileq command does, as calls. Link libtileq-models,
 * which also has all of tileq.h. The rules at the top of that header hold here too.
 *
 * The command's options are given as an array of "name=value" texts that ends in NULL, or as NULL
 * for none. A name is the long name of a flag or an argument in `tileq COMMAND --help`, without its
 * dashes; those that only say how to print are not offered. A flag needs no value, "!name" turns it
 * off, and an option that takes a list is given once for each value. So:
 * {"in=model/", "out=q.gguf", "type=IQ4_K", "pure", NULL}.
 *
 * A call leaves a tree of named results in its job. Later versions may add names.
 */
#ifndef TILEQ_MODELS_H
#define TILEQ_MODELS_H

#include "tileq.h"

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif
/* NOLINTBEGIN(modernize-use-using,readability-identifier-naming): this is C. */

/* ---- Jobs ---------------------------------------------------------------------------------- */

enum {
  TILEQ_LOG,      /* A line that the command would log. */
  TILEQ_WARNING,  /* A sentence. */
  TILEQ_PROGRESS, /* The text names the stage, such as "writing". */
  TILEQ_OUTPUT    /* The next piece of a generated text, or the rules that a budget has chosen. */
};

/* Later versions may add kinds, which should be passed over, and fields at the end. */
typedef struct tileq_event {
  int32_t kind;
  const char* text; /* A zero follows it. Only output can hold control characters. */
  int64_t bytes;
  int64_t done; /* These three are for progress. */
  int64_t total;
  double perplexity; /* So far, or 0 if the stage has scored nothing. */
} tileq_event;

/* Called on the thread that made the call. Returning anything but 0 is tileq_job_cancel. */
typedef int32_t (*tileq_callback)(const tileq_event* event, void* user);

/* It serves one call at a time, and holds that call's results until the next has ended. */
typedef struct tileq_job tileq_job;

/* The callback may be NULL. */
tileq_status tileq_job_create(tileq_callback callback, void* user, tileq_job** job);
void tileq_job_free(tileq_job* job);

/* Any thread may call it, and so may a signal handler. The job's call then soon returns
 * TILEQ_CANCELLED, unless it has just finished, and so do all its later ones. What the command
 * keeps for "resume" after a signal is kept. */
tileq_status tileq_job_cancel(tileq_job* job);

/* The command is "quantize", "ladder", "convert", "imatrix", "perplexity", "compare", "generate",
 * "tokenize", "inspect", "verify", "dump", "speed-model", or "chat" for one turn. Files get the
 * bytes that it would give them. */
tileq_status tileq_job_run(tileq_job* job, const char* command, const char* const* options);

/* One result, by a path such as "/perplexity" or "/tensors/0/type" (a JSON pointer). For a list,
 * the number is its length. A zero follows a text, and `bytes` may be NULL. */
tileq_status tileq_job_number(const tileq_job* job, const char* path, double* number);
tileq_status tileq_job_text(const tileq_job* job, const char* path, const char** text,
                            int64_t* bytes);
/* All of them. Bytes that are not UTF-8 become U+FFFD. */
tileq_status tileq_job_json(tileq_job* job, const char** json);

/* ---- Models -------------------------------------------------------------------------------- */

/* A GGUF file, a Hugging Face folder or a model on the hub, which stays open. The first call that
 * runs it checks and loads its weights, and each but a chat starts from an empty cache. What a call
 * returns belongs to its job. */
typedef struct tileq_model tileq_model;

/* It takes generate's options for loading, "threads", "ubatch-size", and "ctx-size", which by
 * default is the model's own, up to 4096. */
tileq_status tileq_model_open(tileq_job* job, const char* path, const char* const* options,
                              tileq_model** model);
void tileq_model_free(tileq_model* model);

/* The text is UTF-8, and is taken as it is. The options are "no-bos" and "no-parse-special". */
tileq_status tileq_model_tokenize(tileq_job* job, const tileq_model* model, const char* text,
                                  int64_t bytes, const char* const* options, const int32_t** tokens,
                                  int64_t* count);
/* Control tokens give no text. */
tileq_status tileq_model_detokenize(tileq_job* job, const tileq_model* model, const int32_t* tokens,
                                    int64_t count, const char** text, int64_t* bytes);

/* A row of `columns` logits for each of the last `outputs` tokens. */
tileq_status tileq_model_logits(tileq_job* job, tileq_model* model, const int32_t* tokens,
                                int64_t count, int64_t outputs, const float** logits,
                                int64_t* columns);

/* With generate's options for sampling, and "n-predict". The new text comes in TILEQ_OUTPUT events,
 * and is then the result "/text". */
tileq_status tileq_model_generate(tileq_job* job, tileq_model* model, const char* prompt,
                                  int64_t bytes, const char* const* options);

/* ---- Chat ---------------------------------------------------------------------------------- */

/* A conversation is JSON: [{"role": "user", "content": "Hello"}], or an object with such "messages"
 * and perhaps "tools" and "chat_template_kwargs". */

/* The assistant's next turn, with chat's options for sampling and for the template. It comes in
 * TILEQ_OUTPUT events, and is then the results "/content" and "/reasoning". What the last turn left
 * in the cache is reused, as far as the conversations agree. */
tileq_status tileq_model_chat(tileq_job* job, tileq_model* model, const char* conversation,
                              int64_t bytes, const char* const* options);

/* The results "/text" and "/tokens" are the conversation under the model's template. It takes
 * chat's options for the template, and "add-generation-prompt" to start the assistant's turn. */
tileq_status tileq_model_render_chat(tileq_job* job, tileq_model* model, const char* conversation,
                                     int64_t bytes, const char* const* options);

/* Chat templates and the hub need a Python with Jinja2 and huggingface_hub, which runs as a child
 * process. This gives its path, for all later calls; TILEQ_PYTHON in the environment overrules it.
 * With NULL, as at first, it is the python3 beside the program, or else on the PATH. */
tileq_status tileq_set_python(const char* path);

/* ---- Mixes --------------------------------------------------------------------------------- */

/* The type that `tileq quantize` gives a matrix of that GGUF name in this model, under a type or a
 * preset such as "Q4_K_M". The file need hold only the model's keys, embeddings and output matrix.
 */
tileq_status tileq_file_mixed_type(const tileq_file* file, const char* preset, const char* name,
                                   int64_t columns, tileq_type* type);

/* GGUF's name for the architecture of a Hugging Face model_type. It is NULL if tileq does not
 * convert that type, and is otherwise never freed. */
tileq_status tileq_architecture_for(const char* model_type, const char** architecture);

/* Sets `*paired` to 1 if rows 2i and 2i + 1 of each head of attn_q and attn_k are, in files of that
 * architecture, rows i and i + half in transformers, and to 0 if their order is the same. Refuses
 * an architecture that tileq does not know. */
tileq_status tileq_architecture_pairs_rows(const char* architecture, int32_t* paired);

/* NOLINTEND(modernize-use-using,readability-identifier-naming) */
#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif

#endif
