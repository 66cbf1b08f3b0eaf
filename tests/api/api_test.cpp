#include <tileq.h>

#include <algorithm>
#include <thread>

#include "api/boundary.h"
#include "api/cuda_product.h"
#include "backends/cpu/backend.h"
#include "backends/cuda/emulator/emulator.h"
#include "ggml/bundles.h"
#include "ggml/gguf.h"
#include "tests/api/held.h"
#include "tests/api/status.h"
#include "tests/backends/subject.h"
#include "tests/support.h"
#include "tools/bench/matmul_bench.h"
#ifdef TILEQ_HAS_MODELS
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/json_file.h"
#endif

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("api");

TEST_CASE("an interleaved type is quantized in whole bundles, and decoded from any row") {
  const std::vector<float> weights = gaussian(int64_t{120} * 1280, 1);
  const Tensor plain = encoded(format_named("Q4_0"), 1280, weights);
  Held held(interleaved(plain, format_named("Q4_0_R8")));
  int64_t bundle = 0;
  require_ok(tileq_bundle_rows(held.view.type, &bundle));
  CHECK(bundle == 8);
  const auto quantize = [&](int64_t rows, void* out) {
    return tileq_quantize(held.view.type, rows, 1280, weights.data(), nullptr, 1, 2, out);
  };
  std::vector<uint8_t> bytes(held.bytes.size());
  require_ok(quantize(120, bytes.data()));
  CHECK((bytes == held.bytes));
  std::vector<float> decoded(size_t{3} * 1280);
  require_ok(tileq_decode(&held.view, 7, 3, decoded.data()));
  CHECK((decoded == plain.decode(7, 3)));

  const std::string cause = "has 12 rows, but Q4_0_R8 needs a multiple of 8";
  check_status(quantize(12, bytes.data()), cause);
  held.view.shape[1] = 12;
  held.view.bytes /= 10;
  check_status(tileq_decode(&held.view, 0, 1, decoded.data()), cause);
  tileq_matrix* matrix = nullptr;
  check_status(tileq_matrix_create(&held.view, 0, 1, &matrix), cause);
}

TEST_CASE("formats: sizes, names, and quantizing that decodes to the library's own weights") {
  tileq_type type = 0;
  int64_t bytes = 0;
  require_ok(tileq_type_named("iq4_k", &type));
  require_ok(tileq_row_bytes(type, 512, &bytes));
  CHECK(type == 139);
  CHECK(bytes == 288);
  CHECK(std::string(tileq_type_name(type)) == "IQ4_K");
  CHECK(tileq_type_name(9999) == nullptr);

  const std::vector<float> weights = gaussian(int64_t{300} * 512, 1);
  Held held(encoded(format_named("IQ4_K"), 512, weights));
  std::vector<uint8_t> ours(held.bytes.size());
  require_ok(tileq_quantize(type, 300, 512, weights.data(), nullptr, 1, 3, ours.data()));
  CHECK((ours == held.bytes));
  std::vector<float> rows(int64_t{2} * 512);
  require_ok(tileq_decode(&held.view, 298, 2, rows.data()));
  CHECK(rows == held.tensor.decode(298, 2));
  check_status(tileq_decode(&held.view, 299, 2, rows.data()), "has 300 rows");
}

#ifdef TILEQ_HAS_MODELS
TEST_CASE("a model that is built through the API gives transformers' logits") {
  const Folder folder;
  const fs::path path = data_path("checkpoints/mixtral");
  write_gguf(open_model(path, Need::kWeights), folder / "model");
  tileq_file* file = nullptr;
  tileq_graph* g = nullptr;
  require_ok(tileq_file_open((folder / "model").c_str(), &file));
  require_ok(tileq_graph_create(&g));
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
  const std::array<float, 4> frequencies = {1, 0.031622777F, 0.001F, 0.000031622777F};
  const tileq_node angles = tileq_angles(g, frequencies.data(), 4);
  tileq_node x = tileq_embed(g, w("token_embd"), 0);
  for (const char* prefix : {"blk.0.", "blk.1."}) {
    layer = prefix;
    tileq_node h = norm(x, "attn_norm");
    const tileq_node queries = tileq_rope(g, linear(h, "attn_q"), angles, 8, 1);
    const tileq_node keys = tileq_rope(g, linear(h, "attn_k"), angles, 8, 1);
    x = tileq_add(
        g, x, linear(tileq_attention(g, queries, keys, linear(h, "attn_v"), 8, 0), "attn_output"));
    h = norm(x, "ffn_norm");
    const tileq_node route = tileq_route(g, linear(h, "ffn_gate_inp"), 2);
    const tileq_node gate = tileq_experts(g, h, route, w("ffn_gate_exps"));
    h = tileq_swiglu(g, gate, tileq_experts(g, h, route, w("ffn_up_exps")));
    x = tileq_add(g, x, tileq_blend(g, tileq_experts(g, h, route, w("ffn_down_exps")), route));
  }
  layer.clear();
  linear(norm(tileq_output_rows(g, x), "output_norm"), "token_embd");

  const Json expected = read_json(path / "expected.json");
  const auto tokens = expected["tokens"].get<std::vector<int32_t>>();
  tileq_program* program = nullptr;
  require_ok(tileq_program_create(g, 100, 6, 150, 0, 0, &program));
  tileq_graph_free(g);
  tileq_file_free(file);
  const float* logits = nullptr;
  int64_t count = 0;
  for (const tileq_batch& batch :
       {tileq_batch{100, 0, 0, tokens.data(), nullptr}, {50, 100, 6, &tokens[100], nullptr}}) {
    require_ok(tileq_program_run(program, &batch, &logits, &count));
  }
  CHECK(relative_difference(std::span(logits, count),
                            expected["logits"].get<std::vector<float>>()) < 1e-3);
  const tileq_batch no_tokens{1, 0, 1, nullptr, nullptr};
  check_status(tileq_program_run(program, &no_tokens, &logits, &count), "needs 1 tokens");
  tileq_program_free(program);
}
#endif

TEST_CASE("a graph reports its first mistake when it is planned") {
  tileq_graph* graph = nullptr;
  require_ok(tileq_graph_create(&graph));
  const tileq_node x = tileq_input(graph, 4);
  CHECK(tileq_gelu(graph, tileq_columns(graph, x, 1, 2)) == 2);
  CHECK(tileq_add(graph, x, 77) == -1);
  CHECK(tileq_gelu(graph, x) == -1);
  tileq_program* program = nullptr;
  check_status(tileq_program_create(graph, 1, 1, 1, 0, 1, &program), "no node 77");
  CHECK(program == nullptr);
  tileq_graph_free(graph);
}

TEST_CASE("misuse gets a status and a message, which each thread has for itself") {
  const Held held(some_matrices()[0]);
  const auto matrix = held.matrix(0);
  std::vector<float> floats(512);
  tileq_product product{matrix.get(), 1, floats.data(), floats.data(), 2, floats.data(), 2048};
  check_status(tileq_step_quantize(&product, 0), "the workspace has 2048 bytes");
  check_status(tileq_step_multiply(&product, 2), "thread 2 is not one of 2");
  check_status(tileq_multiply_cuda(&product, nullptr), "without TILEQ_CUDA");
  product.tokens = 0;
  check_status(tileq_multiply(&product), "tokens, not 0");
  check_status(tileq_multiply(nullptr), "`product` is NULL");

  tileq_matrix* none = nullptr;
  const auto with = [&](auto tileq_tensor::*field, auto value) {
    tileq_tensor view = held.view;
    view.*field = value;
    return tileq_matrix_create(&view, 0, 1, &none);
  };
  check_status(with(&tileq_tensor::bytes, 5), "bytes, not 5");
  check_status(with(&tileq_tensor::rank, 5), "rank is 5");
  check_status(with(&tileq_tensor::type, 9999U), "9999 is unknown");
  check_status(with(&tileq_tensor::data, nullptr), "`data` is NULL");
  check_status(tileq_matrix_create(&held.view, 64, 1, &none), "flags 64");
  check_status(tileq_matrix_create(&held.view, 0, -1, &none), "not -1");
  std::jthread([] { CHECK(std::string(tileq_error()).empty()); }).join();

  tileq_file* file = nullptr;
  check_status(tileq_file_open("absent", &file), "No such file");
  require_ok(tileq_file_create(&file));
  tileq_value loop{TILEQ_ARRAY, TILEQ_ARRAY, 1, nullptr};
  loop.data = &loop;
  check_status(tileq_file_set_key(file, "loop", &loop), "nested");
  const tileq_value word{TILEQ_STRING, 0, 2, "abc"};
  tileq_value found{};
  require_ok(tileq_file_set_key(file, "word", &word));
  require_ok(tileq_file_key(file, "word", &found));
  CHECK(std::string(static_cast<const char*>(found.data)) == "ab");
  require_ok(tileq_file_set_key(file, "word", nullptr));
  check_status(tileq_file_key(file, "word", &found), "is missing");
  tileq_file_free(file);
}

// What tileq_program_create says of the graph that `build` makes from an input of 4.
tileq_status status_of_graph(const std::function<void(tileq_graph*, tileq_node)>& build) {
  tileq_graph* graph = nullptr;
  require_ok(tileq_graph_create(&graph));
  build(graph, tileq_input(graph, 4));
  tileq_program* program = nullptr;
  const tileq_status status = tileq_program_create(graph, 1, 1, 1, 0, 1, &program);
  tileq_program_free(program);
  tileq_graph_free(graph);
  return status;
}

TEST_CASE("an epsilon or a frequency that would spoil every result is refused") {
  const Held gain(tensor_in_memory("gain", {4}, std::vector<float>(4, 1)));
  const auto with_epsilon = [&](float epsilon) {
    return status_of_graph([&](tileq_graph* graph, tileq_node x) {
      tileq_norm(graph, x, &gain.view, nullptr, epsilon, 0);
    });
  };
  const auto with_frequency = [](float frequency) {
    const std::array frequencies = {1.0F, frequency};
    return status_of_graph(
        [&](tileq_graph* graph, tileq_node /*x*/) { tileq_angles(graph, frequencies.data(), 2); });
  };
  for (const float bad : {NAN, INFINITY, -INFINITY, -1e38F}) {
    check_status(with_epsilon(bad), "epsilon is");
    check_status(with_frequency(bad), "frequency 1 is");
  }
  check_status(with_epsilon(-1e-5F), "epsilon is");
  require_ok(with_epsilon(0));
  require_ok(with_frequency(0));
}

TEST_CASE("a batch may continue the sequence or replace its end, but leave no gap") {
  tileq_graph* graph = nullptr;
  require_ok(tileq_graph_create(&graph));
  const tileq_node x = tileq_input(graph, 4);
  tileq_attention(graph, x, x, x, 4, 0);
  tileq_program* program = nullptr;
  require_ok(tileq_program_create(graph, 4, 1, 16, 0, 1, &program));
  const std::vector<float> rows = gaussian(16, 1);
  const auto run = [&](int64_t position, int64_t count) {
    const tileq_batch batch{count, position, 0, nullptr, rows.data()};
    const float* result = nullptr;
    int64_t floats = 0;
    return tileq_program_run(program, &batch, &result, &floats);
  };
  check_status(run(1, 1), "leaves a gap");
  require_ok(run(0, 4));
  check_status(run(5, 4), "so far has 4 tokens");
  require_ok(run(4, 4));
  require_ok(run(2, 1));
  check_status(run(4, 1), "so far has 3 tokens");
  require_ok(run(3, 1));
  tileq_program_free(program);
  tileq_graph_free(graph);
}

TEST_CASE("what no file could hold is refused when it is given") {
  tileq_file* file = nullptr;
  check_status(tileq_file_open("", &file), "path is empty");
  require_ok(tileq_file_create(&file));
  const uint32_t three = 3;
  const tileq_value number{TILEQ_U32, 0, 1, &three};
  const std::string too_long(2000, 'a');
  check_status(tileq_file_set_key(file, "", &number), "empty name");
  check_status(tileq_file_set_key(file, "", nullptr), "empty name");
  check_status(tileq_file_set_key(file, too_long.c_str(), &number), "2000 bytes");
  check_status(tileq_file_set_key(file, "general.alignment", &number), "not a power of two");
  for (const int32_t kind : {TILEQ_BOOL, TILEQ_ARRAY}) {
    const tileq_value flag{kind, TILEQ_BOOL, 1, &three};
    check_status(tileq_file_set_key(file, "flag", &flag), "0 or 1, not 3");
  }
  CHECK(tileq_file_key_name(file, 0) == nullptr);
  Held held(some_matrices()[1]);
  for (const std::string& name : {std::string(), too_long}) {
    held.view.name = name.c_str();
    check_status(tileq_file_add_tensor(file, &held.view), "name");
  }
  check_status(tileq_file_write(file, ""), "path is empty");
  tileq_file_free(file);
  tileq_type type = 0;
  for (const int64_t columns : {0, -256})
    check_status(tileq_type_for_rows(139, columns, &type), "columns, not");
}

TEST_CASE("a product whose parts overlap is refused, and one whose parts only touch is not") {
  const Held held(some_matrices()[0]);
  const auto matrix = held.matrix(0);
  int64_t bytes = 0;
  require_ok(tileq_workspace_bytes(matrix.get(), 1, 1, &bytes));
  std::vector<float> memory(512 + 200 + bytes / 4 + 1);
  const auto multiply = [&](int64_t x, int64_t out, int64_t workspace) {
    const tileq_product product{matrix.get(),       1,    &memory[x], &memory[out], 1,
                                &memory[workspace], bytes};
    return tileq_multiply(&product);
  };
  require_ok(multiply(0, 512, 712));
  require_ok(multiply(200, 0, 712));
  check_status(multiply(0, 511, 712), "`x` and `out` overlap");
  check_status(multiply(199, 0, 712), "`x` and `out` overlap");
  check_status(multiply(0, 512, 711), "the workspace overlaps");
}

#ifdef TILEQ_HAS_EMULATOR
TEST_CASE("a product on a stream loads no kernel, whatever its number of tokens") {
  for (const Tensor& tensor : some_matrices()) {
    const auto device = cuda::emulator::open();
    const api::CudaProduct on_device(device, tensor, Precision::kFast, 1);
    const int64_t bytes = on_device.workspace_bytes(40);
    const auto x = device->allocate(tensor.columns() * 40 * 4);
    const auto out = device->allocate(tensor.rows() * 40 * 4);
    const auto workspace = device->allocate(bytes);
    const int64_t loaded = device->loaded_kernels();
    for (const int64_t tokens : {1, 9, 40}) {
      on_device.multiply({nullptr, tokens, reinterpret_cast<float*>(x.get()),
                          reinterpret_cast<float*>(out.get()), 0, workspace.get(), bytes},
                         nullptr);
    }
    CHECK(device->loaded_kernels() == loaded);
  }
}

TEST_CASE("a path that a device does without is told of once") {
  const api::CudaProduct product(cuda::emulator::open({.faults = {.replays_nothing = true}}),
                                 some_matrices()[0], Precision::kFast, 1);
  check_contains(tileq_cuda_warnings(), "TILEQ_CUDA_GRAPHS=0");
  CHECK(std::string(tileq_cuda_warnings()).empty());
}

TEST_CASE("each device is checked against the CPU, even beside another of its name") {
  const Tensor tensor = some_matrices()[0];
  const auto prepare = [&](const cuda::emulator::Faults& faults) {
    const api::CudaProduct product(cuda::emulator::open({.faults = faults}), tensor,
                                   Precision::kFast, 1);
  };
  prepare({});
  check_refused("disagrees with the CPU", [&] { prepare({.swapped_registers = true}); });
}
#endif

TEST_SUITE_END();

TEST_SUITE_BEGIN("device");

// The subject's device stands for the caller's CUDA runtime. Only a real GPU has the C entry.
TEST_CASE("a product on the caller's stream and device memory has a graph's bits") {
  const auto device = subject_device();
  const bool is_real = device->stream() != nullptr && device->info().multiprocessors > 2;
  for (const Tensor& tensor : some_matrices()) {
    const Held held(tensor);
    const api::CudaProduct direct(device, tensor, Precision::kFast, 1);
    const auto matrix = held.matrix(is_real ? TILEQ_CUDA : 0);
    for (const int64_t tokens : {1, 9, 40}) {
      const std::vector<float> x = gaussian(tokens * tensor.columns(), 1);
      std::vector<float> out(tokens * tensor.rows());
      const int64_t bytes = direct.workspace_bytes(40);
      const auto memory = device->allocate(4 * std::ssize(x) + 4 * std::ssize(out) + bytes);
      auto* floats = reinterpret_cast<float*>(memory.get());
      device->upload(floats, x.data(), 4 * std::ssize(x));
      const tileq_product product{
          matrix.get(), tokens, floats, floats + x.size(), 0, floats + x.size() + out.size(),
          bytes};
      if (is_real) {
        require_ok(tileq_multiply_cuda(&product, device->stream()));
      } else {
        direct.multiply(product, device->stream());
      }
      device->download(out.data(), product.out, 4 * std::ssize(out));
      device->finish();
      CHECK((out == held.product(subject(), x)));
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
