#include <cmath>
#include <fstream>
#include <numeric>
#include <random>
#include <thread>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/emulator/emulator.h"
#include "ggml/gguf.h"
#include "models/checkpoint/checkpoint.h"
#include "models/context.h"
#include "pipeline/calibrate/covariance.h"
#include "pipeline/calibrate/imatrix_watcher.h"
#include "pipeline/quantize/partial_file.h"
#include "pipeline/quantize/write.h"
#include "tests/pipeline/calibrating.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("calibrate");

Imatrix collect(const ModelData& data, const Backend& backend, std::span<const int32_t> tokens,
                int64_t batch) {
  Imatrix imatrix;
  Context(build_model_graph(data, 1, imatrix_watcher(imatrix, true)), backend,
          {batch, batch, std::ssize(tokens)})
      .evaluate(tokens, 0, std::ssize(tokens));
  return imatrix;
}

TEST_CASE("an imatrix holds the mean squares of a matrix's inputs, on any backend and batch size") {
  const ModelData data = small_llama();
  const std::vector<int32_t> tokens = {5, 9, 200, 9};
  std::vector<float> expected(256);
  for (const int32_t token : tokens) {
    const std::vector<float> row = data.tensor("token_embd.weight").decode(token, 1);
    double mean_square = 1e-5;
    for (const float value : row) mean_square += value * value / 256;
    for (size_t j = 0; j < row.size(); ++j)
      expected[j] += static_cast<float>(row[j] * row[j] / mean_square / 4);
  }
  const Imatrix whole = collect(data, *cpu::make_backend({}), tokens, 4);
  CHECK(whole.entries.size() == 15);
  CHECK(relative_difference(whole.entries.at("blk.0.attn_v.weight").means(), expected) < 1e-5);
  const Imatrix on_device = collect(data, *cuda::make_backend(cuda::emulator::open()), tokens, 3);
  for (const auto& [name, entry] : whole.entries) {
    CHECK(entry.counts == std::vector<double>{4});
    CHECK(relative_difference(on_device.entries.at(name).means(), entry.means()) < 0.01);
  }
}

TEST_CASE("both forms of imatrix give the same importances, with ones for an unvisited expert") {
  const Folder folder;
  Tensor experts = tensor_in_memory("blk.0.ffn_up_exps.weight", {2, 1, 3}, std::vector<float>(6));
  Imatrix imatrix{{{experts.name, {{2048, 1024, 0, 0, 256, 768}, {1024, 0, 256}}}}, {"a text"}, 2};
  for (const ImatrixForm form : {ImatrixForm::kLegacy, ImatrixForm::kGguf}) {
    write_imatrix(imatrix, folder / "file", form);
    const Imatrix read = read_imatrix(folder / "file");
    CHECK(read.datasets == imatrix.datasets);
    CHECK(read.chunks == 2);
    for (const char* name : {"blk.0.ffn_up_exps.weight", "blk.0.ffn_gate_exps.weight"}) {
      experts.name = name;
      CHECK(read.importance(experts) == std::vector<float>{2, 1, 1, 1, 1, 3});
    }
  }
}

TEST_CASE("the legacy form is read as its layout says, whole or refused") {
  const Folder folder;
  std::string bytes;
  for (const int32_t number : {1, 1}) append_number(bytes, number);
  bytes += 'w';
  for (const int32_t number : {3, 2}) append_number(bytes, number);
  for (const float value : {6.0F, 1.5F}) append_number(bytes, value);
  write_file(folder / "file", bytes);
  Imatrix imatrix = read_imatrix(folder / "file");
  CHECK(imatrix.entries.at("w").means() == std::vector<float>{2, 0.5});

  // Three calls of 512 tokens, and 512 tokens more.
  imatrix.merge({{{"w", {{6 * 512, 0.5 * 512}, {512}}}}, {}});
  CHECK(imatrix.entries.at("w").means() == std::vector<float>{3, 0.5});
  check_refused("has 3 values", [&] { imatrix.merge({{{"w", {{1, 2, 3}, {1}}}}, {}}); });
  for (size_t size = 0; size < bytes.size(); ++size) {
    write_file(folder / "file", bytes.substr(0, size));
    check_refused("cut short", [&] { read_imatrix(folder / "file"); });
  }
}

TEST_CASE("feedback is a factorization of the inputs' covariance, whatever the threads") {
  constexpr int64_t kWidth = 96;
  constexpr int64_t kTokens = 20000;
  std::vector<float> rows = gaussian(kTokens * kWidth, 1);
  for (int64_t i = 1; i < std::ssize(rows); ++i) rows[i] += 0.5F * rows[i - 1];
  for (int64_t i = 0; i < std::ssize(rows); ++i)
    rows[i] *= i % kWidth == 7 ? 0 : static_cast<float>(1 + i % kWidth % 5);
  const auto factor = [&](int threads) {
    Covariance covariance(kWidth, *cpu::make_backend({}));
    covariance.add(std::span(rows).first(77 * kWidth), threads);
    covariance.add(std::span(rows).subspan(77 * kWidth), threads);
    return covariance.feedback(1e-4F);
  };
  const Feedback feedback = factor(1);
  CHECK(factor(3).factor == feedback.factor);
  for (int64_t j = 0; j < kWidth; ++j) {
    CHECK(feedback.order[j] / 16 == feedback.order[j / 16 * 16] / 16);
    CHECK(feedback.order[j] / 32 == feedback.order[j / 32 * 32] / 32);
  }

  const std::vector<float> error = gaussian(kWidth, 2);
  double direct = 0;
  for (int64_t t = 0; t < kTokens; ++t)
    direct += std::pow(std::inner_product(error.begin(), error.end(), &rows[t * kWidth], 0.0), 2);
  double factored = 0;
  for (int64_t j = 0; j < kWidth; ++j) {
    double left = error[feedback.order[j]];
    for (int64_t k = 0; k < j; ++k)
      left += error[feedback.order[k]] * feedback.factor[Feedback::factor_at(k, j)];
    factored += feedback.costs[j] * left * left;
  }
  // The difference is the damping.
  CHECK(factored / direct == doctest::Approx(1.02).epsilon(0.015).scale(0));

  Covariance spoiled(kWidth, *cpu::make_backend({}));
  rows[5] = INFINITY;
  spoiled.add(rows, 1);
  check_refused("not finite", [&] { spoiled.feedback(1); });
}

struct Stop {};

// Returns how many tensors were reused. It stops once `weights` are done.
int64_t write_until(const ModelData& source, const Recipe& recipe, const fs::path& path,
                    WriteOptions options, int64_t weights = INT64_MAX, const Shards& shards = {}) {
  options.resume = true;
  options.progress = [&](int64_t done) {
    weights -= done;
    if (weights < 0) throw Stop();
  };
  Quantization quantization(source, recipe, {.effort = 0});
  Output output{quantization, path, shards};
  try {
    write_quantized(source, {&output, 1}, options);
  } catch (const Stop&) {
    CHECK_FALSE(fs::exists(path));
  }
  return output.reuse.resumed;
}

TEST_CASE("calibration brings logits closer, on other text of its kind") {
  const Folder folder;
  const ModelData source = small_llama();
  const auto backend = cpu::make_backend({.precision = Precision::kExact});
  const Calibration calibration{random_text(32, 4), *backend};
  const auto error = [&](const Calibration* used) {
    write_until(source, {preset_named("IQ3_K"), true, nullptr, &format_named("F16")},
                folder / "out", {.calibration = used});
    const std::vector<int32_t> tokens = random_text(1, 5).tokens;
    return relative_difference(logits_of(read_gguf(folder / "out"), *backend, tokens, 64, 64),
                               logits_of(source, *backend, tokens, 64, 64));
  };
  CHECK(error(&calibration) < 0.7 * error(nullptr));
}

TEST_CASE("a resumed file is the uninterrupted one, at any thread count") {
  const ModelData source = small_llama();
  const auto backend = cpu::make_backend({});
  const Calibration calibration{random_text(4, 6), *backend};
  const Recipe recipe{preset_named("IQ4_KS")};
  for (const Calibration* used : {static_cast<const Calibration*>(nullptr), &calibration}) {
    const Folder folder;
    CHECK(write_until(source, recipe, folder / "whole", {.threads = 1, .calibration = used}) == 0);
    CHECK(write_until(source, recipe, folder / "out", {.threads = 2, .calibration = used},
                      source.weights() / 3) == 0);
    check_refused("GGUF", [&] { read_gguf(partial_path(folder / "out")); });
    const int64_t reused =
        write_until(source, recipe, folder / "out", {.threads = 5, .calibration = used},
                    source.weights() * 2 / 3);
    CHECK(reused > 2);
    CHECK(write_until(source, recipe, folder / "out", {.threads = 3, .calibration = used}) >
          reused);
    CHECK((read_file(folder / "out") == read_file(folder / "whole")));
    CHECK(folder.listing().size() == 2);
  }
}

TEST_CASE("a tensor is reused only if its source, its settings and its bytes are unchanged") {
  const Folder folder;
  const ModelData source = small_llama();
  const Recipe recipe{preset_named("Q4_0")};
  const fs::path out = folder / "out";
  write_until(source, recipe, out, {}, source.weights() - 1);
  const std::string left = read_file(partial_path(out));
  const auto reused = [&](const std::string& partial, const ModelData& model, const Recipe& used,
                          const WriteOptions& options = {}) {
    write_file(partial_path(out), partial);
    const int64_t count = write_until(model, used, out, options);
    write_until(model, used, folder / "fresh", options);
    CHECK((read_file(out) == read_file(folder / "fresh")));
    return count;
  };
  CHECK(reused(left, source, recipe) == 20);
  CHECK(reused(left, source, {.preset = recipe.preset, .rules = parse_rules("attn_k=q8_0")}) == 18);
  CHECK(reused(left, source, recipe, {.circumstances = "another version"}) == 0);
  const auto backend = cpu::make_backend({});
  const Calibration calibration{random_text(2, 7), *backend};
  CHECK(reused(left, source, recipe, {.calibration = &calibration}) == 5);

  write_file(partial_path(out), left);
  const Calibration unfit{{2, {299, 300}}, *backend};
  check_refused("outside the vocabulary",
                [&] { write_until(source, recipe, out, {.calibration = &unfit}); });
  CHECK((read_file(partial_path(out)) == left));

  ModelData edited;
  edited.metadata = source.metadata;
  for (Tensor tensor : source.tensors()) {
    if (tensor.name == "blk.1.attn_k.weight")
      tensor.read_rows = source.tensor("blk.1.attn_v.weight").read_rows;
    edited.add(tensor);
  }
  CHECK(reused(left, edited, recipe) == 19);

  std::string damaged = left;
  damaged[damaged.size() / 2] ^= 1;
  CHECK(reused(damaged, source, recipe) == 19);
  CHECK(reused(left.substr(0, left.size() - 1), source, recipe) == 0);
  std::mt19937 engine(8);
  for (int round = 0; round < 8; ++round) {
    damaged = left;
    for (int i = 0; i < 20; ++i)
      damaged[left.size() - 9 - engine() % 1000] = static_cast<char>(engine());
    CHECK(reused(damaged, source, recipe) < 20);
  }
}

TEST_CASE("tensors are reused from any shards, into any others") {
  const Folder folder;
  const ModelData source = small_llama();
  const Recipe recipe{preset_named("Q4_0")};
  write_until(source, recipe, folder / "whole", {}, INT64_MAX, {11, 10});
  write_until(source, recipe, folder / "out", {}, source.weights() - 1, {0, 7, 7, 7});
  CHECK(folder.listing().size() == 6);
  CHECK(write_until(source, recipe, folder / "out", {}, INT64_MAX, {11, 10}) == 20);
  CHECK(folder.listing().size() == 4);
  for (const size_t shard : {0, 1}) {
    CHECK((read_file(shard_path(folder / "out", shard, 2)) ==
           read_file(shard_path(folder / "whole", shard, 2))));
  }
}

TEST_CASE("finished tensors outlast a shortage, but not a refusal of the source") {
  const ModelData source = small_llama();
  const Recipe recipe{preset_named("Q4_0")};
  const auto reused_after = [&](const std::function<void()>& mishap) {
    const Folder folder;
    Quantization quantization(source, recipe, {.effort = 0});
    int tensors = 0;
    Output output{quantization, folder / "out"};
    CHECK_THROWS(write_quantized(source, {&output, 1}, {.progress = [&](int64_t /*weights*/) {
                                   if (++tensors > 9) concerning("a tensor", mishap);
                                 }}));
    return write_until(source, recipe, folder / "out", {});
  };
  CHECK(reused_after([] { const Buffer buffer(int64_t{1} << 60); }) == 9);
  CHECK(reused_after([] { throw std::bad_alloc(); }) == 9);
  CHECK(reused_after([] { fail("it holds a NaN"); }) == 0);
}

TEST_CASE("a source that is overwritten or cut meanwhile gives no output") {
  for (const bool is_cut : {false, true}) {
    const Folder folder;
    write_gguf(small_llama(), folder / "source");
    const auto written = fs::last_write_time(folder / "source") - std::chrono::seconds(9);
    fs::last_write_time(folder / "source", written);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));  // File times are coarse.
    const ModelData source = read_gguf(folder / "source");
    std::string other = read_file(folder / "source");
    other[other.size() - 4] ^= 1;
    Quantization quantization(source, {preset_named("Q4_0")}, {.effort = 0});
    const auto overwrite = [&](int64_t /*weights*/) {
      std::ofstream(folder / "source") << other.substr(0, is_cut ? 5000 : other.size());
      fs::last_write_time(folder / "source", written);
    };
    check_refused("source changed while it was being read", [&] {
      Output output{quantization, folder / "out"};
      write_quantized(source, {&output, 1}, {.progress = overwrite});
    });
    CHECK_FALSE(fs::exists(folder / "out"));
  }
}

TEST_CASE("two runs do not write one file") {
  const Folder folder;
  const ModelData source = small_llama();
  PartialFile first(source, folder / "out");
  check_refused("another process", [&] { PartialFile(source, folder / "out", {20, 1}); });
  first.keep();
  check_refused("another process", [&] { PartialFile(source, folder / "out").keep(); });
  CHECK(folder.listing().size() == 1);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
