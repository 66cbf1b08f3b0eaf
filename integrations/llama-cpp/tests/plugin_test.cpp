// Drives the plug-in through ggml's scheduler, as llama.cpp does. The reference is ggml's own
// product of the weights that ggml decodes.
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>
#include <ggml-backend-impl.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <random>
#include <span>
#include <string>
#include <vector>

namespace {

constexpr int64_t kColumns = 512;
constexpr int64_t kRows = 80;
constexpr int64_t kExperts = 6;

using Floats = std::vector<float>;
using Bytes = std::vector<uint8_t>;

void load_backends() {
  if (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU) == nullptr) ggml_backend_load_all();
  REQUIRE(ggml_backend_load(TILEQ_PLUGIN) != nullptr);
}

Floats gaussian(int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) value = normal(random);
  return values;
}

Bytes quantized(ggml_type type, int64_t rows) {
  const Floats importance(kColumns, 1);
  Bytes bytes(rows * ggml_row_size(type, kColumns));
  ggml_quantize_chunk(type, gaussian(rows * kColumns, 1).data(), bytes.data(), 0, rows, kColumns,
                      importance.data());
  return bytes;
}

Bytes as_f32(ggml_type type, const Bytes& bytes) {
  if (type == GGML_TYPE_F32) return bytes;
  const size_t count = bytes.size() / ggml_type_size(type) * ggml_blck_size(type);
  Bytes floats(count * sizeof(float));
  ggml_get_type_traits(type)->to_float(bytes.data(), reinterpret_cast<float*>(floats.data()),
                                       static_cast<int64_t>(count));
  return floats;
}

double relative_error(const Floats& values, const Floats& expected) {
  REQUIRE(values.size() == expected.size());
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    error += std::pow(values[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

ggml_context_ptr small_context() { return ggml_context_ptr(ggml_init({1 << 20, nullptr, true})); }

struct Loaded {
  Loaded(ggml_backend_buffer_type_t place, ggml_type type, int64_t matrices, const Bytes& bytes)
      : tensor(ggml_new_tensor_3d(context.get(), type, kColumns, kRows, matrices)),
        buffer(ggml_backend_alloc_ctx_tensors_from_buft(context.get(), place)) {
    ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
  }

  Bytes read() const {
    Bytes bytes(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
    return bytes;
  }

  ggml_context_ptr context = small_context();
  ggml_tensor* tensor;
  ggml_backend_buffer_ptr buffer;
};

// It gets weights, and floats and experts to take views of.
using Build = std::function<ggml_tensor*(ggml_context*, ggml_tensor*, ggml_tensor*, ggml_tensor*)>;

struct Outcome {
  Floats values;
  std::string backend;
  ggml_status status;
};

// Each of these has the plug-in's backend, and then the CPU's.
struct Engine {
  Engine() {
    load_backends();
    ours.reset(ggml_backend_init_by_name("tileq", nullptr));
    cpu.reset(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
    REQUIRE(ours != nullptr);
    panels = ggml_backend_dev_buffer_type(ggml_backend_dev_by_name("tileq"));
    set_threads(2);
  }

  template <class Function>
  static Function* find(const ggml_backend_ptr& backend, const char* name) {
    return reinterpret_cast<Function*>(ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(ggml_backend_get_device(backend.get())), name));
  }

  void set_threads(int count) const {
    for (const ggml_backend_ptr* backend : {&ours, &cpu})
      find<void(ggml_backend_t, int)>(*backend, "ggml_backend_set_n_threads")(backend->get(),
                                                                              count);
  }

  Outcome run(const Loaded& weights, const Build& build, int32_t experts_below = kExperts) const {
    const ggml_context_ptr context = small_context();
    ggml_tensor* x = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, kColumns, 300);
    ggml_tensor* experts = ggml_new_tensor_2d(context.get(), GGML_TYPE_I32, kExperts, 100);
    const ggml_backend_buffer_ptr inputs(ggml_backend_alloc_ctx_tensors(context.get(), cpu.get()));
    ggml_backend_tensor_set(x, gaussian(ggml_nelements(x), 2).data(), 0, ggml_nbytes(x));
    for (int32_t i = 0; i < ggml_nelements(experts); ++i)
      static_cast<int32_t*>(experts->data)[i] = (i + i / 6 * (i / 6)) % experts_below;

    ggml_tensor* result = build(context.get(), weights.tensor, x, experts);
    ggml_cgraph* graph = ggml_new_graph(context.get());
    ggml_build_forward_expand(graph, result);
    std::array backends{ours.get(), cpu.get()};
    const ggml_backend_sched_ptr scheduler(
        ggml_backend_sched_new(backends.data(), nullptr, 2, GGML_DEFAULT_GRAPH_SIZE, false, true));
    const ggml_status status = ggml_backend_sched_graph_compute(scheduler.get(), graph);
    Floats values(ggml_nelements(result));
    ggml_backend_tensor_get(result, values.data(), 0, ggml_nbytes(result));
    return {values,
            ggml_backend_name(ggml_backend_sched_get_tensor_backend(scheduler.get(), result)),
            status};
  }

  // Rounding Gaussian activations to 8 bits costs 0.5% to 0.8%, and a long prompt's weights as
  // much.
  void check(ggml_type type, int64_t matrices, const Build& build,
             const std::string& backend = "tileq") const {
    const Bytes bytes = quantized(type, kRows * matrices);
    const Outcome outcome = run({panels, type, matrices, bytes}, build);
    const Outcome expected =
        run({ggml_backend_cpu_buffer_type(), GGML_TYPE_F32, matrices, as_f32(type, bytes)}, build);
    CHECK(outcome.status == GGML_STATUS_SUCCESS);
    CHECK(outcome.backend == backend);
    CHECK(expected.backend == "CPU");
    CHECK(relative_error(outcome.values, expected.values) < 0.015);
  }

  ggml_backend_ptr ours;
  ggml_backend_ptr cpu;
  ggml_backend_buffer_type_t panels = nullptr;
};

Build product(int64_t tokens) {
  return [=](ggml_context* context, ggml_tensor* weights, ggml_tensor* x, ggml_tensor*) {
    return ggml_mul_mat(context, weights, ggml_view_2d(context, x, kColumns, tokens, x->nb[1], 0));
  };
}

// Each token uses three experts, with that many rows of input.
Build mixture(int64_t tokens, int64_t inputs) {
  return [=](ggml_context* context, ggml_tensor* weights, ggml_tensor* x, ggml_tensor* experts) {
    return ggml_mul_mat_id(
        context, weights,
        ggml_view_3d(context, x, kColumns, inputs, tokens, x->nb[1], inputs * x->nb[1], 0),
        ggml_view_2d(context, experts, 3, tokens, experts->nb[1], 0));
  };
}

// Q8_1 and Q8_K are only for activations.
std::vector<ggml_type> types_of_weights() {
  std::vector<ggml_type> types{GGML_TYPE_F32};
  for (int i = 0; i < GGML_TYPE_COUNT; ++i) {
    const auto type = static_cast<ggml_type>(i);
    if (ggml_get_type_traits(type)->to_float != nullptr) types.push_back(type);
  }
  return types;
}

// It must come first, since the plug-in looks for a GPU only once.
TEST_CASE("it offers no device beside a GPU, unless asked to") {
  const auto has_device = [](const char* wish) {
    if (const pid_t child = fork(); child != 0) {
      int status = 0;
      waitpid(child, &status, 0);
      REQUIRE(WIFEXITED(status));
      return WEXITSTATUS(status) == 1;
    }
    static ggml_backend_device gpu{};
    gpu.iface.get_name = gpu.iface.get_description = [](ggml_backend_dev_t) { return "Mock0"; };
    gpu.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    ggml_backend_device_register(&gpu);
    setenv("TILEQ_BESIDE_GPU", wish, 1);
    load_backends();
    _exit(ggml_backend_dev_by_name("tileq") != nullptr ? 1 : 0);
  };
  CHECK_FALSE(has_device(""));
  CHECK(has_device("1"));
}

TEST_CASE("it multiplies by every type, and gives the bytes back") {
  const Engine engine;
  for (const ggml_type type : types_of_weights()) {
    const std::string name = ggml_type_name(type);
    CAPTURE(name);
    for (const int64_t tokens : {1, 150}) engine.check(type, 1, product(tokens));
    const Bytes bytes = quantized(type, kRows);
    const Loaded weights(engine.panels, type, 1, bytes);
    for (int i = 0; i < 3; ++i) CHECK((as_f32(type, weights.read()) == as_f32(type, bytes)));
  }
}

TEST_CASE("it multiplies by experts") {
  const Engine engine;
  for (const ggml_type type : {GGML_TYPE_Q4_K, GGML_TYPE_MXFP4, GGML_TYPE_BF16}) {
    for (const int64_t tokens : {1, 100}) {
      for (const int64_t inputs : {1, 3}) engine.check(type, kExperts, mixture(tokens, inputs));
    }
  }
}

TEST_CASE("an expert that does not exist fails the graph") {
  const Engine engine;
  const Loaded stack(engine.panels, GGML_TYPE_Q8_0, kExperts,
                     quantized(GGML_TYPE_Q8_0, kRows * kExperts));
  CHECK(engine.run(stack, mixture(9, 1), kExperts + 1).status == GGML_STATUS_FAILED);
  CHECK(engine.run(stack, mixture(9, 1)).status == GGML_STATUS_SUCCESS);
}

TEST_CASE("an input may have gaps, and more axes") {
  Engine().check(
      GGML_TYPE_Q4_0, 1,
      [](ggml_context* context, ggml_tensor* weights, ggml_tensor* x, ggml_tensor*) {
        return ggml_mul_mat(
            context, weights,
            ggml_permute(context, ggml_reshape_3d(context, x, kColumns, 10, 30), 0, 2, 1, 3));
      });
}

TEST_CASE("ggml's own ops can still use the weights") {
  const Engine engine;
  engine.check(
      GGML_TYPE_Q5_K, 1,
      [](ggml_context* context, ggml_tensor* weights, ggml_tensor*, ggml_tensor* experts) {
        return ggml_get_rows(context, weights, ggml_view_1d(context, experts, 9, 0));
      },
      "CPU");
  engine.check(
      GGML_TYPE_Q5_K, 1,
      [](ggml_context* context, ggml_tensor* weights, ggml_tensor* x, ggml_tensor*) {
        const size_t row = weights->nb[1];
        return ggml_mul_mat(context, ggml_view_2d(context, weights, kColumns, 20, row, 7 * row), x);
      },
      "CPU");
}

TEST_CASE("weights may be written in parts, and some that are not finite are left to ggml") {
  const Engine engine;
  const Bytes bytes = quantized(GGML_TYPE_F16, kRows);
  const Loaded weights(engine.panels, GGML_TYPE_F16, 1, bytes);
  const Outcome whole = engine.run(weights, product(5));

  ggml_backend_buffer_clear(weights.buffer.get(), 0xFF);
  CHECK((weights.read() == Bytes(bytes.size(), 0xFF)));
  const Outcome spoilt = engine.run(weights, product(5));
  CHECK(spoilt.backend == "CPU");
  CHECK(std::isnan(spoilt.values[0]));

  ggml_backend_tensor_set(weights.tensor, bytes.data(), 0, 1001);
  ggml_backend_tensor_set(weights.tensor, &bytes[1001], 1001, bytes.size() - 1001);
  CHECK((engine.run(weights, product(5)).values == whole.values));
}

int64_t resident_pages() {
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident;
}

TEST_CASE("weights that come from a mapped file are resident once, and the file is unharmed") {
  constexpr int64_t kMatrices = 200;
  const Engine engine;
  const Bytes bytes = quantized(GGML_TYPE_F32, kRows * kMatrices);
  const Loaded weights(engine.panels, GGML_TYPE_F32, kMatrices, bytes);
  std::FILE* file = std::tmpfile();
  REQUIRE(write(fileno(file), bytes.data(), bytes.size()) == std::ssize(bytes));

  const int64_t before = resident_pages();
  void* mapped = mmap(nullptr, bytes.size(), PROT_READ, MAP_SHARED, fileno(file), 0);
  ggml_backend_tensor_set(weights.tensor, mapped, 0, bytes.size());
  CHECK((resident_pages() - before) * sysconf(_SC_PAGESIZE) < std::ssize(bytes) / 4);
  CHECK(std::ranges::equal(bytes, std::span(static_cast<uint8_t*>(mapped), bytes.size())));
  munmap(mapped, bytes.size());
  std::fclose(file);
}

TEST_CASE("it runs on the CPU backend that was given a pool, with the same result on any threads") {
  const Engine engine;
  const Loaded weights(engine.panels, GGML_TYPE_Q4_K, 1, quantized(GGML_TYPE_Q4_K, kRows));
  const Outcome alone = engine.run(weights, product(150));

  static int graphs = 0;
  static const auto kCompute = engine.cpu->iface.graph_compute;
  engine.cpu->iface.graph_compute = [](ggml_backend_t backend, ggml_cgraph* graph) {
    graphs += ggml_graph_node(graph, -1)->op == GGML_OP_CUSTOM ? 1 : 0;
    return kCompute(backend, graph);
  };
  for (const int threads : {1, 5}) {
    Engine::find<void(ggml_backend_t, ggml_threadpool_t)>(
        engine.cpu, "ggml_backend_cpu_set_threadpool")(engine.cpu.get(), nullptr);
    engine.set_threads(threads);
    CHECK((engine.run(weights, product(150)).values == alone.values));
  }
  CHECK(graphs == 2);
}

}  // namespace
