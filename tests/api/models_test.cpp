// The second header, and the cancelling beneath it.
#include <tileq_models.h>

#include "backends/cpu/backend.h"
#include "base/cancel.h"
#include "ggml/checksums.h"
#include "ggml/gguf.h"
#include "models/context.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("api");

using Texts = std::vector<std::string>;

// A job that notes its events, and cancels at one of them.
struct Watched {
  explicit Watched(size_t last_event = SIZE_MAX) : last(last_event) {
    const auto note = [](const tileq_event* event, void* user) -> int32_t {
      auto& self = *static_cast<Watched*>(user);
      self.events.emplace_back(event->text, event->bytes);
      return self.events.size() > self.last ? 1 : 0;
    };
    REQUIRE(tileq_job_create(note, this, &job) == TILEQ_OK);
  }
  ~Watched() { tileq_job_free(job); }
  Watched(const Watched&) = delete;
  Watched& operator=(const Watched&) = delete;

  tileq_status run(const char* command, const Texts& options) const {
    std::vector<const char*> list;
    for (const std::string& option : options) list.push_back(option.c_str());
    list.push_back(nullptr);
    return tileq_job_run(job, command, list.data());
  }

  double number(const char* path) const {
    double value = 0;
    REQUIRE_MESSAGE(tileq_job_number(job, path, &value) == TILEQ_OK, std::string(tileq_error()));
    return value;
  }

  size_t last;
  Texts events;
  tileq_job* job = nullptr;
};

void check_failure(tileq_status status, tileq_status expected, const std::string& cause) {
  CHECK(status == expected);
  check_contains(tileq_error(), cause);
}

Texts quantizing(const fs::path& output) {
  return {"in=" + data_path("checkpoints/llama").string(), "out=" + output.string(), "type=Q4_0",
          "resume", "threads=1"};
}

TEST_CASE("a job's results are read by their paths") {
  const Folder folder;
  const Watched watched;
  REQUIRE(watched.run("quantize", quantizing(folder / "out")) == TILEQ_OK);
  const ModelData written = read_gguf(folder / "out");
  CHECK(watched.number("/bytes") == fs::file_size(folder / "out"));
  CHECK(watched.number("/tensors") == written.tensors().size());
  const char* text = nullptr;
  REQUIRE(tileq_job_text(watched.job, "/tensors/1/name", &text, nullptr) == TILEQ_OK);
  CHECK(text == written.tensors()[1].name);

  double number = 0;
  for (const char* path : {"/absent", "bytes", "/tensors/999", "/tensors/x", "/bytes/0"})
    check_failure(tileq_job_number(watched.job, path, &number), TILEQ_REFUSED, "no result");
  check_failure(tileq_job_number(watched.job, "/rules", &number), TILEQ_REFUSED, "not a number");
  check_failure(tileq_job_text(watched.job, "/bytes", &text, nullptr), TILEQ_REFUSED, "not a text");

  check_failure(watched.run("quantize", {"type=Q4_0"}), TILEQ_BAD_OPTION, "IN is required");
  check_failure(watched.run("quantize", {"in"}), TILEQ_BAD_OPTION, "needs a value");
  check_failure(watched.run("serve", {}), TILEQ_BAD_OPTION, "'serve' is unknown");
  REQUIRE(tileq_job_json(watched.job, &text) == TILEQ_OK);
  CHECK(std::string(text) == R"({"warnings":[]})");
}

TEST_CASE("cancelled at any event, quantizing resumes to the same bytes") {
  const Folder folder;
  const Watched whole;
  REQUIRE(whole.run("quantize", quantizing(folder / "whole")) == TILEQ_OK);
  double reused = 0;
  for (size_t last = 0; last < whole.events.size(); last += 3) {
    const Watched stopped(last);
    check_failure(stopped.run("quantize", quantizing(folder / "out")), TILEQ_CANCELLED, "cancel");
    CHECK_FALSE(fs::exists(folder / "out"));
    CHECK(stopped.run("verify", {"model=absent"}) == TILEQ_CANCELLED);
    const Watched resumed;
    REQUIRE(resumed.run("quantize", quantizing(folder / "out")) == TILEQ_OK);
    CHECK(resumed.number("/reused_tensors") >= reused);
    reused = resumed.number("/reused_tensors");
    CHECK((read_file(folder / "out") == read_file(folder / "whole")));
    fs::remove(folder / "out");
    CHECK(folder.listing().size() == 1);
  }
  CHECK(reused > 10);
}

TEST_CASE("the calls for models refuse NULL") {
  const Watched watched;
  tileq_job* job = watched.job;
  const std::string path = data_path("checkpoints/llama");
  tileq_model* model = nullptr;
  REQUIRE(tileq_model_open(job, path.c_str(), nullptr, &model) == TILEQ_OK);
  tileq_model* other = nullptr;
  const int32_t token = 1;
  const int32_t* tokens = nullptr;
  const float* logits = nullptr;
  const char* text = nullptr;
  int64_t count = 0;
  double number = 0;
  const auto check = [](tileq_status status) { check_failure(status, TILEQ_REFUSED, "is NULL"); };
  check(tileq_job_create(nullptr, nullptr, nullptr));
  check(tileq_job_cancel(nullptr));
  check(tileq_job_number(nullptr, "/vocabulary", &number));
  check(tileq_job_number(job, nullptr, &number));
  check(tileq_job_number(job, "/vocabulary", nullptr));
  check(tileq_job_text(job, "/architecture", nullptr, &count));
  check(tileq_job_json(job, nullptr));
  check(tileq_job_run(nullptr, "verify", nullptr));
  check(tileq_job_run(job, nullptr, nullptr));
  check(tileq_model_open(nullptr, path.c_str(), nullptr, &other));
  check(tileq_model_open(job, nullptr, nullptr, &other));
  check(tileq_model_open(job, path.c_str(), nullptr, nullptr));
  check(tileq_model_tokenize(job, nullptr, "a", 1, nullptr, &tokens, &count));
  check(tileq_model_tokenize(job, model, nullptr, 1, nullptr, &tokens, &count));
  check(tileq_model_tokenize(job, model, "a", 1, nullptr, nullptr, &count));
  check(tileq_model_tokenize(job, model, "a", 1, nullptr, &tokens, nullptr));
  check(tileq_model_detokenize(job, nullptr, &token, 1, &text, &count));
  check(tileq_model_detokenize(job, model, nullptr, 1, &text, &count));
  check(tileq_model_detokenize(job, model, &token, 1, nullptr, &count));
  check(tileq_model_logits(job, nullptr, &token, 1, 1, &logits, &count));
  check(tileq_model_logits(job, model, nullptr, 1, 1, &logits, &count));
  check(tileq_model_logits(job, model, &token, 1, 1, nullptr, &count));
  check(tileq_model_logits(job, model, &token, 1, 1, &logits, nullptr));
  check(tileq_model_generate(job, nullptr, "a", 1, nullptr));
  check(tileq_model_generate(job, model, nullptr, 1, nullptr));
  check_failure(tileq_model_generate(job, model, "a", -1, nullptr), TILEQ_REFUSED, "length");

  // One call's results may be the next one's arguments.
  REQUIRE(tileq_model_tokenize(job, model, "a b", 3, nullptr, &tokens, &count) == TILEQ_OK);
  REQUIRE(tileq_model_detokenize(job, model, tokens, count, &text, nullptr) == TILEQ_OK);
  CHECK(std::string(text) == "a b");
  tileq_model_free(model);
  tileq_model_free(nullptr);
  tileq_job_free(nullptr);
}

TEST_CASE("checksums, loading and a batch notice a cancel, and the model still runs") {
  const ModelData data = small_llama();
  const std::vector<int32_t> tokens = some_tokens();
  const auto backend = cpu::make_backend({.threads = 3});
  Context model(data, *backend, {70, 1, 70});
  const auto logits = [&] {
    std::vector<float> result;
    model.evaluate(tokens, 0, 1, [&](int64_t /*first*/, std::span<const float> row) {
      result.assign(row.begin(), row.end());
    });
    return result;
  };
  const std::vector<float> expected = logits();
  {
    const std::atomic<bool> flag = true;
    const CancelScope scope(&flag);
    CHECK_THROWS_AS(verify_tensors(data, 2), Cancelled);
    CHECK_THROWS_AS(Context(data, *backend, {1, 1, 1}), Cancelled);
    CHECK_THROWS_AS(logits(), Cancelled);
  }
  CHECK(logits() == expected);
}

TEST_CASE("cancelling a job does not cancel the calls that its callback makes") {
  struct Seen {
    tileq_job* job = nullptr;
    tileq_status status = TILEQ_INTERNAL;
  } seen;
  const auto callback = [](const tileq_event* /*event*/, void* user) -> int32_t {
    auto& own = *static_cast<Seen*>(user);
    tileq_job_cancel(own.job);
    const std::array<float, 32> weights{};
    std::array<uint8_t, 18> block{};
    own.status = tileq_quantize(2, 1, 32, weights.data(), nullptr, 1, 1, block.data());
    return 0;
  };
  REQUIRE(tileq_job_create(callback, &seen, &seen.job) == TILEQ_OK);
  const Folder folder;
  const Texts texts = quantizing(folder / "out");
  const char* options[] = {texts[0].c_str(), texts[1].c_str(), texts[2].c_str(), nullptr};
  CHECK(tileq_job_run(seen.job, "quantize", options) == TILEQ_CANCELLED);
  CHECK(seen.status == TILEQ_OK);
  tileq_job_free(seen.job);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
