#include "pipeline/quantize/padding.h"

#include "backends/cpu/backend.h"
#include "models/checkpoint/checkpoint.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("quantize");

TEST_CASE("padding gives every family's down matrices whole spans, and leaves its logits") {
  std::vector<fs::path> folders = family_folders();
  for (const char* name : {"llama", "gpt2", "phi3", "qwen3-moe", "mixtral", "gemma3"})
    folders.push_back(data_path(concat("checkpoints/", name)));
  const auto backend = cpu::make_backend({.precision = Precision::kExact});
  const std::vector<int32_t> tokens = {3, 1, 4, 15, 9, 2, 6, 5};
  Monitor monitor;
  for (const fs::path& folder : folders) {
    CAPTURE(folder);
    const ModelData model = open_model(folder, Need::kWholeFile);
    const ModelData padded = with_padded_feed_forward(model, monitor);
    CHECK(padded.weights() > model.weights());
    for (const Tensor& tensor : padded.tensors()) {
      if (tensor.name.find("ffn_down") != std::string::npos && tensor.name.ends_with(".weight"))
        CHECK(tensor.columns() % kSpanWeights == 0);
    }
    CHECK(relative_difference(logits_of(padded, *backend, tokens, 8, 8),
                              logits_of(model, *backend, tokens, 8, 8)) < 1e-5);
  }
}

TEST_CASE("padding widens each expert's importances") {
  const ModelData model = open_model(data_path("checkpoints/qwen3-moe"), Need::kWholeFile);
  const Tensor& down = model.tensor("blk.0.ffn_down_exps.weight");
  Imatrix imatrix;
  Imatrix::Entry& entry = imatrix.entries[down.name];
  entry.counts.assign(down.matrices(), 2);
  for (int64_t expert = 0; expert < down.matrices(); ++expert)
    entry.sums.insert(entry.sums.end(), down.columns(), 2.0 * static_cast<double>(expert + 1));
  pad_imatrix(model, imatrix);
  Monitor monitor;
  const auto means = imatrix.importance(with_padded_feed_forward(model, monitor).tensor(down.name));
  for (int64_t i = 0; i < down.matrices() * kSpanWeights; ++i) {
    const int64_t expert = i / kSpanWeights;
    const double share = i % kSpanWeights < down.columns() ? 1 : 1e-6;
    REQUIRE(means.at(i) / share == doctest::Approx(static_cast<double>(expert + 1)));
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
