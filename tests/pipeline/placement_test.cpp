#include "pipeline/placement.h"

#include <numeric>
#include <random>

#include "backends/cuda/backend.h"
#include "backends/cuda/emulator/emulator.h"
#include "ggml/split_backend.h"
#include "models/checkpoint/checkpoint.h"
#include "models/context.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("placement");

using cuda::Place;

struct PlacementLog : Monitor {
  void warn(const std::string& sentence) override { warnings += sentence; }

  std::string warnings;
};

ModelData small_mixture() {
  return open_model(data_path("checkpoints") / "qwen3-moe", Need::kWeights);
}

TEST_CASE("layers are shared out in proportion, and all of them") {
  PlacementLog log;
  using Counts = std::vector<int64_t>;
  CHECK(share_layers("3,1", 32, 2, log) == Counts{24, 8});
  CHECK(share_layers("0.5/0/0.5", 10, 4, log) == Counts{5, 0, 5});
  CHECK(share_layers("3;;1,", 8, 2, log) == Counts{6, 2});
  CHECK(share_layers("", 7, 2, log) == Counts{7});
  CHECK(share_layers("0,0", 7, 2, log) == Counts{7});
  CHECK(log.warnings.empty());
  CHECK(share_layers("1,1,1", 8, 2, log) == Counts{4, 4});
  check_contains(log.warnings, "there is no GPU 2");
  for (const char* bad : {"a", "-1,2", "nan", "1,inf"})
    check_refused("is not a share", [&] { share_layers(bad, 8, 4, log); });

  std::mt19937 engine(1);
  for (int round = 0; round < 200; ++round) {
    const int64_t layers = 1 + engine() % 100;
    const Counts counts = share_layers(
        concat(engine() % 9, ',', engine() % 9, ',', 1 + engine() % 9), layers, 3, log);
    CHECK(std::reduce(counts.begin(), counts.end()) == layers);
    CHECK(std::ranges::min(counts) >= 0);
  }
}

TEST_CASE("the first pattern that is found holds, and streaming stays within the memory") {
  const ModelData model = small_mixture();
  PlacementLog log;
  const auto places = [&](const PlacementOptions& options, int64_t memory = int64_t{1} << 30) {
    return place_tensors(options, model, 0, memory, log);
  };
  const auto all = places({.cpu_experts = true});
  CHECK(all.at("blk.1.ffn_down_exps.weight") == Place::kStreamed);
  CHECK(!all.contains("blk.1.ffn_gate_inp.weight"));
  CHECK(places({.tensor_overrides = {"exps=CPU"}}) == all);
  const auto first = places({.cpu_expert_layers = 1});
  CHECK(first.size() == 3);
  CHECK(places({.tensor_overrides = {R"(blk\.[1-9]{1,2}\.=CUDA0,exps=CPU)"}}) == first);
  CHECK(places({.tensor_overrides = {R"(blk\.[1-9]=CUDA0)"}, .cpu_experts = true}) == first);
  CHECK(log.warnings.empty());

  const int64_t each = model.tensor("blk.0.ffn_up_exps.weight").bytes();
  const auto streamed = [](const auto& found) {
    return std::ranges::count_if(
        found, [](const auto& entry) { return entry.second == Place::kStreamed; });
  };
  CHECK(streamed(places({.cpu_expert_layers = 1}, each * 6)) == 1);
  CHECK(streamed(places({.cpu_experts = true, .no_streaming = true})) == 0);
  CHECK(places({.tensor_overrides = {"nothing=CPU"}}).empty());
  check_contains(log.warnings, "none of the GPU's matrices");
  check_refused("-ot exps: it must be", [&] { places({.tensor_overrides = {"exps"}}); });
  check_refused("-ot (=CPU: missing closing", [&] { places({.tensor_overrides = {"(=CPU"}}); });
  CHECK(places({.tensor_overrides = {"", ",exps=Vulkan0"}, .cpu_experts = true}).empty());
  check_contains(log.warnings, "-ot exps=Vulkan0: these tensors stay with their layer");
}

std::unique_ptr<Backend> exact_gpu(const std::shared_ptr<cuda::Device>& device,
                                   std::function<Place(const Tensor&)> place = {}) {
  return cuda::make_backend(
      device, {Precision::kExact, {}, {std::move(place), {.precision = Precision::kExact}}});
}

TEST_CASE("wherever its matrices are, a model gives the same logits") {
  const std::vector<int32_t> tokens(140, 3);
  for (const fs::path& path :
       {data_path("checkpoints") / "qwen3-moe", data_path("families") / "gpt-oss",
        data_path("quantized") / "gptq-4-act-order"}) {
    const ModelData model = open_model(path, Need::kWeights);
    const auto expected =
        logits_of(model, *cpu::make_backend({.precision = Precision::kExact}), tokens, 5, 140);
    for (const size_t seed : {0, 1, 2}) {
      const cuda::emulator::Options gpu{.has_dependent_launch = true};
      const auto backend = exact_gpu(cuda::emulator::open(gpu), [seed](const Tensor& matrix) {
        return static_cast<Place>((std::hash<std::string>()(matrix.name) + seed) % 3);
      });
      CHECK(relative_difference(logits_of(model, *backend, tokens, 5, 137), expected) < 0.003);
    }
  }
}

TEST_CASE("experts on the CPU take no memory of the GPU, and only a long prompt streams them") {
  const ModelData model = small_mixture();
  const std::vector<int32_t> tokens(200, 3);
  struct Use {
    int64_t free_bytes;
    int64_t waits;
    std::vector<float> logits;
  };
  const auto use = [&](Place place, int64_t count) {
    const auto device = cuda::emulator::open();
    Context context(model,
                    *exact_gpu(device,
                               [place](const Tensor& matrix) {
                                 return matrix.matrices() > 1 ? place : Place::kDevice;
                               }),
                    {count, 1, 200});
    Use result{device->free_bytes(), -device->waits(), {}};
    context.evaluate(std::span(tokens).first(count), 0, 1,
                     [&](int64_t, std::span<const float> logits) {
                       result.logits.assign(logits.begin(), logits.end());
                     });
    result.waits += device->waits();
    return result;
  };
  int64_t stacks = 0;
  int64_t bytes = 0;
  for (const Tensor& tensor : model.tensors()) {
    stacks += tensor.matrices() > 1 ? 1 : 0;
    bytes += tensor.matrices() > 1 ? tensor.bytes() : 0;
  }
  const Use few = use(Place::kStreamed, 1);
  CHECK(few.free_bytes >= use(Place::kDevice, 1).free_bytes + bytes);
  CHECK(few.waits == 1 + stacks / 3 * 2);  // The gate and the up projection go together.
  // But for the last layer's, which has one row.
  const Use many = use(Place::kStreamed, 200);
  CHECK(many.waits == 1 + 2);
  CHECK(use(Place::kHost, 200).waits == few.waits);
  CHECK(relative_difference(many.logits, use(Place::kDevice, 200).logits) < 0.003);
}

TEST_CASE("two GPUs with memories of their own each hold their layers, and give one GPU's bits") {
  const ModelData model = small_mixture();
  const std::vector<int32_t> tokens = {1, 2, 3, 4, 5};
  const auto first = cuda::emulator::open();
  const auto second = cuda::emulator::open();
  const auto both = split_backend(exact_gpu(first), 1, exact_gpu(second));
  CHECK(logits_of(model, *both, tokens, 2, 4) == logits_of(model, *exact_gpu(first), tokens, 2, 4));

  const cuda::Allocation memory = first->allocate(4);
  check_refused("out of bounds", [&] { second->clear(memory.get(), 4); });
}

TEST_CASE("a covariance is summed on the GPU, or on the CPU if it does not fit") {
  constexpr int64_t kWidth = 160;
  const std::vector<float> rows = gaussian(kWidth * 600, 1);
  const auto sums_on = [&](const Backend& backend) {
    const auto gram = backend.gram(kWidth);
    gram->add(std::span(rows).first(kWidth * 21), 1);
    gram->add(std::span(rows).subspan(kWidth * 21), 1);
    gram->finish();
    std::vector<float> all;
    for (int64_t i = 0; i < kWidth * kWidth; ++i) all.push_back(gram->at(i / kWidth, i % kWidth));
    return all;
  };
  const std::vector<float> expected = sums_on(*cpu::make_backend({.precision = Precision::kExact}));
  const auto roomy = cuda::emulator::open({.order = cuda::emulator::Order::kBackward});
  const int64_t free = roomy->free_bytes();
  CHECK(relative_difference(sums_on(*cuda::make_backend(roomy)), expected) < 1e-6);
  CHECK(roomy->launch_counts()["gram"] == 3);
  CHECK(roomy->free_bytes() == free);
  CHECK(sums_on(*cuda::make_backend(cuda::emulator::open({.memory_bytes = 4 * kWidth * kWidth}))) ==
        expected);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
