// A program that links libtileq and libtileq-models has two copies of the former. In any order,
// errors and handles must pass between them. It takes a GGUF file of a model.
#include <tileq_models.h>

#include <cstdio>
#include <cstring>

namespace {

int failures = 0;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::printf("failed: %s; the error is '%s'\n", what, tileq_error());
  ++failures;
}

bool says(tileq_status status, const char* cause) {
  return status != TILEQ_OK && std::strstr(tileq_error(), cause) != nullptr;
}

}  // namespace

int main(int count, char** words) {
  if (count != 2) return 2;
  tileq_job* job = nullptr;
  tileq_file* file = nullptr;
  tileq_type type = 0;
  expect(tileq_job_create(nullptr, nullptr, &job) == TILEQ_OK, "making a job");
  expect(says(tileq_job_run(job, "first", nullptr), "'first'"), "an error of tileq_models.h");
  expect(says(tileq_type_named("second", &type), "second"), "a later one of tileq.h");
  expect(says(tileq_job_run(job, "third", nullptr), "'third'"), "and one after that");

  expect(tileq_file_open(words[1], &file) == TILEQ_OK, "opening the file");
  expect(tileq_file_mixed_type(file, "Q4_0", "output.weight", 256, &type) == TILEQ_OK &&
             std::strcmp(tileq_type_name(type), "Q6_K") == 0,
         "a handle of tileq.h in a call of tileq_models.h");
  tileq_file_free(file);
  tileq_job_free(job);
  return failures;
}
