// Whole graphs, sequences and shared weights, through tileq.h.
#include <tileq.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "backends/cpu/backend.h"
#include "ggml/gguf.h"
#include "tests/api/status.h"
#include "tests/support.h"
#ifdef TILEQ_HAS_MODELS
#include "models/checkpoint/checkpoint.h"
#endif

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("api");

using Floats = std::vector<float>;
using OwnedProgram = std::unique_ptr<tileq_program, void (*)(tileq_program*)>;

OwnedProgram program_of(const std::function<void(tileq_graph*)>& build,
                        const tileq_limits& limits) {
  tileq_graph* graph = nullptr;
  require_ok(tileq_graph_create(&graph));
  build(graph);
  tileq_program* program = nullptr;
  require_ok(tileq_program_create_with(graph, &limits, 0, 1, &program));
  tileq_graph_free(graph);
  return {program, tileq_program_free};
}

tileq_tensor view_of(const Floats& values, std::array<int64_t, 3> shape) {
  return {nullptr, 0, 3, {shape[0], shape[1], shape[2], 1}, values.data(), 4 * std::ssize(values),
          nullptr};
}

#ifdef TILEQ_HAS_MODELS
// The fixture phi3-long, beyond its original context: LongRoPE, a window and fused matrices.
void build_phi3(tileq_graph* g, const tileq_file* file) {
  std::deque<tileq_tensor> views;
  std::string layer;
  const auto w = [&](const char* name) {
    require_ok(
        tileq_file_tensor(file, concat(layer, name, ".weight").c_str(), &views.emplace_back()));
    return &views.back();
  };
  const auto norm = [&](tileq_node x, const char* name) {
    return tileq_norm(g, x, w(name), nullptr, 1e-5F, 0);
  };
  const auto linear = [&](tileq_node x, const char* name) {
    return tileq_matmul(g, x, w(name), nullptr);
  };
  Floats frequencies = {1.2F, 3, 7.5F};
  for (int i = 0; i < 3; ++i)
    frequencies[i] = static_cast<float>(std::pow(10000, -i / 3.0) / frequencies[i]);
  const auto magnitude = static_cast<float>(std::sqrt(1 + std::log(4) / std::log(64)));
  const tileq_node angles = tileq_scaled_angles(g, frequencies.data(), 3, magnitude);
  tileq_node x = tileq_embed(g, w("token_embd"), 0);
  for (const char* prefix : {"blk.0.", "blk.1."}) {
    layer = prefix;
    tileq_node h = linear(norm(x, "attn_norm"), "attn_qkv");
    const tileq_node queries = tileq_rope(g, tileq_columns(g, h, 0, 32), angles, 8, 0);
    const tileq_node keys = tileq_rope(g, tileq_columns(g, h, 32, 16), angles, 8, 0);
    h = tileq_attention(g, queries, keys, tileq_columns(g, h, 48, 16), 8, 100);
    x = tileq_add(g, x, linear(h, "attn_output"));
    h = linear(norm(x, "ffn_norm"), "ffn_up");
    const tileq_node gate = tileq_columns(g, h, 0, 48);
    x = tileq_add(g, x, linear(tileq_swiglu(g, gate, tileq_columns(g, h, 48, 48)), "ffn_down"));
  }
  layer.clear();
  tileq_sensitive_matmul(g, norm(tileq_output_rows(g, x), "output_norm"), w("token_embd"), nullptr);
}

TEST_CASE("a whole model gives the logits of models/, in sequences that are forked and restored") {
  constexpr int32_t kTokens = 150;
  constexpr int64_t kVocabulary = 384;
  const Folder folder;
  const ModelData data = open_model(data_path("checkpoints/phi3-long"), Need::kWeights);
  write_gguf(data, folder / "model");
  std::vector<int32_t> tokens(kTokens);
  for (int32_t i = 0; i < kTokens; ++i) tokens[i] = i * i % 380;
  const Floats expected = logits_of(data, *cpu::make_backend({.threads = 1}), tokens, 2, kTokens);

  tileq_file* file = nullptr;
  require_ok(tileq_file_open((folder / "model").c_str(), &file));
  auto first = program_of([&](tileq_graph* g) { build_phi3(g, file); },
                          {kTokens, 1, kTokens, 1, 0, TILEQ_CACHE_F16, TILEQ_CACHE_F16});
  tileq_file_free(file);
  const tileq_mixed_batch prompt{kTokens - 1, nullptr, nullptr, tokens.data(),
                                 0,           nullptr, 0,       nullptr};
  require_ok(tileq_program_run_mixed(first.get(), &prompt, nullptr, 0, 0));
  int64_t bytes = 0;
  require_ok(tileq_sequence_save(first.get(), 0, nullptr, 0, &bytes));
  std::vector<uint8_t> saved(bytes);
  check_status(tileq_sequence_save(first.get(), 0, saved.data(), bytes - 1, &bytes), "`out` has");
  require_ok(tileq_sequence_save(first.get(), 0, saved.data(), bytes, &bytes));

  const auto share = [&](const tileq_limits& limits) {
    tileq_program* program = nullptr;
    require_ok(tileq_program_share(first.get(), &limits, &program));
    return OwnedProgram(program, tileq_program_free);
  };
  const auto coded = share({1, 1, kTokens, 1, 0, TILEQ_CACHE_Q8_0, TILEQ_CACHE_F16});
  check_status(tileq_sequence_load(coded.get(), 0, saved.data(), bytes), "has q8_0 and f16");
  const auto second = share({3, 3, kTokens, 2, 0, TILEQ_CACHE_F16, TILEQ_CACHE_F16});
  first.reset();
  check_status(tileq_sequence_load(second.get(), 1, saved.data(), bytes - 1), "cut short");
  require_ok(tileq_sequence_load(second.get(), 1, saved.data(), bytes));
  require_ok(tileq_sequence_copy(second.get(), 1, 0));
  check_status(tileq_sequence_cut(second.get(), 0, 119), "it can go back to 120");
  require_ok(tileq_sequence_cut(second.get(), 0, 148));
  int64_t length = 0;
  int64_t earliest = 0;
  require_ok(tileq_sequence_length(second.get(), 0, &length, &earliest));
  CHECK(length == 148);
  CHECK(earliest == 120);

  const std::array sequences = {0, 1, 0};
  const std::array positions = {148, 149, 149};
  const std::array ids = {tokens[148], tokens[149], tokens[149]};
  const std::array outputs = {1, 0, 2};
  const tileq_mixed_batch batch{3, sequences.data(), positions.data(), ids.data(), 0, nullptr,
                                3, outputs.data()};
  Floats out(3 * kVocabulary);
  require_ok(
      tileq_program_run_mixed(second.get(), &batch, out.data(), kVocabulary, std::ssize(out)));
  CHECK(relative_difference(std::span(out).last(2 * kVocabulary), expected) < 1e-6);
  CHECK(std::ranges::equal(std::span(out).first(kVocabulary), std::span(out).last(kVocabulary)));
}
#endif

TEST_CASE("experts follow the caller's routing, from strided inputs to a strided output") {
  const Floats weights = {1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 1, 0, 0, 0, 0, 1, 1};
  const tileq_tensor stack = view_of(weights, {4, 2, 3});
  const auto program = program_of(
      [&](tileq_graph* g) {
        const tileq_node x = tileq_input(g, 4);
        const tileq_node indices = tileq_input(g, 2);
        const tileq_node route = tileq_given_route(g, indices, tileq_input(g, 2), 3);
        tileq_blend(g, tileq_experts(g, x, route, &stack), route);
      },
      {2, 1, 2, 1, 0, 0, 0});
  // A token's row, its indices and its routing weights lie side by side.
  const Floats rows = {1, 2, 3, 4, 2, 0, 10, 1, 5, 6, 7, 8, -1, 1, 100, 2};
  std::array inputs = {tileq_input_rows{rows.data(), 8}, tileq_input_rows{&rows[4], 8},
                       tileq_input_rows{&rows[6], 8}};
  tileq_mixed_batch batch{2, nullptr, nullptr, nullptr, 3, inputs.data(), 0, nullptr};
  Floats out(5, -1);
  const auto run = [&](int64_t stride, int64_t floats) {
    return tileq_program_run_mixed(program.get(), &batch, out.data(), stride, floats);
  };
  require_ok(run(3, 5));
  CHECK(out == Floats{31, 72, -1, 14, 16});
  check_status(run(3, 4), "needs 5 floats, but `out` has 4");
  check_status(run(1, 5), "a stride of 1");
  inputs[0].stride = 3;
  check_status(run(3, 5), "a stride of 3");
  batch.input_count = 2;
  check_status(run(3, 5), "needs 3 inputs, not 2");
  const tileq_batch plain{1, 0, 0, nullptr, rows.data()};
  const float* result = nullptr;
  int64_t floats = 0;
  check_status(tileq_program_run(program.get(), &plain, &result, &floats), "differ in width");
}

TEST_CASE("scales, products, soft caps and attention's parameters reach the graph") {
  const Floats logit = {0.5F};
  const tileq_tensor sinks = view_of(logit, {1, 1, 1});
  const auto program = program_of(
      [&](tileq_graph* g) {
        const tileq_node x = tileq_input(g, 1);
        const tileq_node seen = tileq_attention_with(g, x, x, x, 1, 0, 0.25F, 3, &sinks);
        tileq_soft_cap(g, tileq_mul(g, tileq_scale(g, x, 5), seen), 20);
      },
      {1, 1, 1, 1, 0, 0, 0});
  const float x = 2;
  const tileq_batch batch{1, 0, 0, nullptr, &x};
  const float* result = nullptr;
  int64_t floats = 0;
  require_ok(tileq_program_run(program.get(), &batch, &result, &floats));
  const double seen = 2 / (1 + std::exp(0.5 - 3 * std::tanh(1 / 3.0)));
  CHECK(std::fabs(*result - 20 * std::tanh(10 * seen / 20)) < 1e-5);
}

TEST_CASE("under tileq_program_create, a graph with a window can go back to any position") {
  tileq_graph* graph = nullptr;
  require_ok(tileq_graph_create(&graph));
  const tileq_node x = tileq_input(graph, 4);
  tileq_attention(graph, x, x, x, 4, 3);
  tileq_program* program = nullptr;
  require_ok(tileq_program_create(graph, 1, 1, 200, 0, 1, &program));
  const Floats rows = gaussian(800, 1);
  const auto run = [&](int64_t position) {
    const tileq_batch batch{1, position, 0, nullptr, &rows[4 * position]};
    const float* result = nullptr;
    int64_t floats = 0;
    require_ok(tileq_program_run(program, &batch, &result, &floats));
    return Floats(result, result + floats);
  };
  std::vector<Floats> results;
  for (int64_t position = 0; position < 200; ++position) results.push_back(run(position));
  CHECK(run(2) == results[2]);
  tileq_program_free(program);
  tileq_graph_free(graph);
}

TEST_CASE("a run's result can be the next run's input") {
  const Floats frequencies = gaussian(4, 1);
  const Floats gains = gaussian(8, 2);
  const tileq_tensor gain = view_of(gains, {8, 1, 1});
  const auto program = program_of(
      [&](tileq_graph* g) {
        const tileq_node x = tileq_input(g, 8);
        const tileq_node turned = tileq_rope(g, x, tileq_angles(g, frequencies.data(), 4), 8, 0);
        tileq_norm(g, turned, &gain, nullptr, 1e-5F, 0);
      },
      {3, 1, 3, 1, 0, TILEQ_CACHE_F16, TILEQ_CACHE_F16});
  const auto run = [&](const float* rows) {
    const tileq_batch batch{3, 0, 0, nullptr, rows};
    const float* result = nullptr;
    int64_t floats = 0;
    require_ok(tileq_program_run(program.get(), &batch, &result, &floats));
    return std::span(result, floats);
  };
  const auto kept = [](std::span<const float> rows) { return Floats(rows.begin(), rows.end()); };
  const Floats start = gaussian(24, 3);
  const Floats expected = kept(run(kept(run(start.data())).data()));
  CHECK(kept(run(run(start.data()).data())) == expected);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
