// Parts, work folders and forecasts.
#include "backends/cpu/backend.h"
#include "models/checkpoint/checkpoint.h"
#include "models/context.h"
#include "models/model_graph.h"
#include "pipeline/quantize/quantize.h"
#include "pipeline/sweep/forecast.h"
#include "pipeline/sweep/part_runner.h"
#include "pipeline/sweep/relay.h"
#include "tests/pipeline/calibrating.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("sweep");

GraphParts::Fits at_most(int64_t experts) {
  return [=](const GraphPart& part) {
    return part.kind == GraphPart::Kind::kExperts && part.experts() <= experts;
  };
}

std::vector<float> swept_logits(const GraphParts& parts, const TextBatches& text,
                                const Backend& backend) {
  WorkFolder folder;
  TextRows rows(folder, "rows");
  std::vector<float> logits;
  for (const GraphPart& part : parts.all()) {
    rows.drop_before(parts, part.stage);
    PartRunner runner(part, text, backend);
    for (const int64_t batch : text.all()) {
      if (&part != &parts.head()) runner.advance(batch, rows);
      if (&part == &parts.head())
        std::ranges::copy(runner.result(batch, rows), std::back_inserter(logits));
    }
  }
  return logits;
}

// In ragged batches, of which the first has no outputs.
void check_sweep(const ModelData& model, int64_t experts, int64_t context = 14) {
  const auto backend = cpu::make_backend({});
  const TextBatches text = TextBatches::scored(random_text(2, 3, context), 7, {context / 3 + 1});
  const Graph graph = build_model_graph(model, context);
  Context whole(graph, *backend, text.limits());
  std::vector<float> expected;
  for (int64_t chunk = 0; chunk < text.chunks(); ++chunk) {
    whole.evaluate(text.chunk(chunk), 0, text.chunk_outputs(),
                   [&](int64_t /*first*/, std::span<const float> logits) {
                     expected.insert(expected.end(), logits.begin(), logits.end());
                   });
  }
  CHECK((swept_logits(GraphParts(graph, at_most(experts)), text, *backend) == expected));
}

TEST_CASE("every architecture gives the same bits in parts as whole, plain or quantized") {
  std::vector<fs::path> paths = family_folders();
  for (const std::string& name : kCheckpoints) paths.push_back(data_path("checkpoints") / name);
  for (const char* name : {"published/mxfp4", "published/int4", "quantized/gptq-4-act-order"})
    paths.push_back(data_path(name));
  for (const fs::path& path : paths) {
    CAPTURE(path);
    const ModelData model = open_model(path, Need::kWeights);
    check_sweep(model, 1);
    const Quantization quantized(
        model, {.preset = preset_named("Q4_0"), .pure = true, .allow_requantize = true},
        {.effort = 0});
    check_sweep(quantized.result(), 3);
  }
}

TEST_CASE("experts give the same bits in groups of any size, with any column orders") {
  const ModelData source = deep_mixture(2);
  for (const bool is_shared : {false, true}) {
    ModelData model;
    model.metadata = source.metadata;
    for (Tensor tensor : source.tensors()) {
      if (tensor.matrices() > 1) {
        Tensor stack = with_act_order(
            gaussian_matrix(format_named("GPTQ4_G32"), tensor.rows(), tensor.columns(), 1));
        for (int64_t expert = 1; expert < tensor.matrices() && !is_shared; ++expert) {
          std::vector<int32_t> order(stack.column_order.end() - tensor.columns(),
                                     stack.column_order.end());
          std::rotate(order.begin(), order.begin() + expert, order.end());
          stack.column_order.insert(stack.column_order.end(), order.begin(), order.end());
        }
        tensor = {tensor.name, stack.format, tensor.shape, stack.read_rows, stack.column_order};
      }
      model.add(tensor);
    }
    for (const int64_t experts : {1, 2, 5}) check_sweep(model, experts, 300);
  }
}

TEST_CASE("a sweep reads each weight once, and of a table only the rows for the text") {
  for (const char* family : {"families/gemma4-small", "families/gpt-oss"}) {
    const ModelData source = open_model(data_path(family), Need::kWeights);
    std::map<std::string, std::vector<int>> reads;
    ModelData model;
    model.metadata = source.metadata;
    for (const Tensor& original : source.tensors()) {
      Tensor tensor = as_floats(original);
      std::vector<int>& counts = reads[tensor.name] = std::vector<int>(tensor.rows());
      tensor.read_rows = [&counts, read = tensor.read_rows](int64_t first, int64_t count,
                                                            uint8_t* out) {
        for (int64_t row = first; row < first + count; ++row) ++counts[row];
        read(first, count, out);
      };
      model.add(tensor);
    }
    const Graph graph = build_model_graph(model, 12);
    const Chunks text = random_text(20, 3, 12);
    swept_logits(GraphParts(graph, at_most(1)), TextBatches::whole(text),
                 *cpu::make_backend({.threads = 1}));
    const std::set<int32_t> ids(text.tokens.begin(), text.tokens.end());
    for (const Tensor& tensor : model.tensors()) {
      if (!tensor.name.ends_with(".weight")) continue;
      if (tensor.name == "token_embd.weight") continue;  // It is the output matrix too.
      CAPTURE(tensor.name);
      const bool is_table = tensor.name.starts_with("per_layer_token");
      // A program with a cache reads the first and the last row again, for its fingerprint.
      for (int32_t row = 1; row + 1 < tensor.rows(); ++row)
        CHECK(reads[tensor.name][row] == (is_table && !ids.contains(row) ? 0 : 1));
    }
  }
}

TEST_CASE("only what later stages read is kept between them") {
  const ModelData model = open_model(data_path("families/gemma4-small"), Need::kWeights);
  const Graph graph = build_model_graph(model, 12);
  const GraphParts parts(graph, at_most(1));
  // Each layer's input is 8 values. The second layer lends keys and values of 8 to the fourth, and
  // the third lends ones of 16 to the fifth.
  const std::array<int64_t, 6> lent = {0, 0, 16, 48, 32, 0};
  for (int64_t stage = 1; stage <= std::ssize(lent); ++stage) {
    int64_t values = -graph.width(graph.stage_input(stage));
    for (const NodeId id : parts.entering(stage)) values += graph.width(id);
    CHECK(values == (6 - stage) * 8 + lent.at(stage - 1));
  }
}

TEST_CASE("a relay deals equal layers out evenly, and every part to one rank") {
  struct OneOfThree : Ranks {
    int own = 0;
    int index() const override { return own; }
    int count() const override { return 3; }
  };
  const ModelData model = deep_mixture(12);
  const Graph graph = build_model_graph(model);
  const GraphParts parts(graph, at_most(1));
  const auto cost_of = [](const GraphPart& part) {
    return part.kind == GraphPart::Kind::kExperts ? Relay::Cost{10, 20} : Relay::Cost{1, 0};
  };
  std::vector<int> owners(parts.all().size());
  for (OneOfThree ranks; ranks.own < 3; ++ranks.own) {
    const Relay relay(parts.all(), cost_of, ranks);
    int groups = 0;
    for (const GraphPart& part : parts.all()) {
      owners[parts.index_of(part)] += relay.is_own(part) ? 1 : 0;
      groups += relay.is_own(part) && part.kind == GraphPart::Kind::kExperts ? 1 : 0;
    }
    CHECK(std::abs(groups - 20) <= 1);
  }
  CHECK(std::ranges::count(owners, 1) == std::ssize(owners));
}

TEST_CASE("a work folder takes a damaged file for none, and removes only its own") {
  const Folder outer;
  const fs::path path = outer / "job.tileq-work";
  {
    WorkFolder folder(path, 0, Ranks::alone());
    check_refused("another process", [&] { const WorkFolder second(path, 0, Ranks::alone()); });
    folder.put("a", "some bytes");
    folder.put("empty", "");
    CHECK(folder.get<std::string>("empty").empty());
  }
  write_file(path / "notes.txt", "mine");
  const std::string whole = read_file(path / "a.tileq");
  WorkFolder folder(path, 0, Ranks::alone());
  CHECK(folder.has_earlier_work());
  CHECK(folder.get<std::string>("a") == "some bytes");
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string damaged = whole;
    damaged[i] ^= 1;
    for (const std::string& bytes : {damaged, whole.substr(0, i)}) {
      write_file(path / "a.tileq", bytes);
      CHECK_FALSE(folder.find<std::vector<float>>("a"));
    }
  }
  check_refused("missing or damaged", [&] { folder.get<std::string>("a"); });
  folder.hold_work_of([] {});
  CHECK(folder.names("").empty());
  CHECK(read_file(path / "notes.txt") == "mine");
  check_refused("free", [&] { const WorkFolder large(outer / "b/c", kMaxSize, Ranks::alone()); });
  CHECK(outer.listing().size() == 1);
}

TEST_CASE("a forecast samples each kind of work once, until the job has timed it") {
  int samples = 0;
  const Work slow{"slow", 100, [&] { return ++samples, 1000.0; }};
  Forecast forecast;
  forecast.plan(slow);
  forecast.plan(slow);
  forecast.plan({"quick", 10, [] { return 1e6; }});
  CHECK(forecast.seconds_left() == 2e5 + 1e7);
  forecast.done(slow, 0.01);
  CHECK(forecast.seconds_left() == 1.99e5 + 1e7);
  forecast.done(slow);
  CHECK(forecast.seconds_left() == doctest::Approx(1e7).epsilon(1e-3));
  CHECK(samples == 1);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
