#include <algorithm>
#include <functional>
#include <numeric>

#include "api/boundary.h"
#include "api/cuda_product.h"
#include "api/graphs.h"
#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "base/arithmetic.h"
#include "base/buffer.h"

using namespace tileq;
using namespace tileq::api;

struct tileq_program {  // NOLINT(readability-identifier-naming)
  tileq_program(std::unique_ptr<Program> compiled, int64_t batch)
      : program(std::move(compiled)), most_tokens(batch), inputs(widths().size()) {
    const int64_t width = std::reduce(widths().begin(), widths().end());
    packed = Buffer(checked_product(batch, checked_product(width, sizeof(float))));
  }

  const std::vector<int64_t>& widths() const { return program->outline().input_widths; }

  std::unique_ptr<Program> program;
  int64_t most_tokens;
  std::vector<std::span<const float>> inputs;
  Buffer packed;  // For inputs whose rows are not dense, or that a run would overwrite.
  std::span<const float> result{};  // Of the latest run.

  bool is_result(const float* rows) const {
    return std::less_equal()(result.data(), rows) &&
           std::less()(rows, result.data() + result.size());
  }
};

namespace {

CacheType cache_type_of(int32_t type) {
  if (type != TILEQ_CACHE_F16 && type != TILEQ_CACHE_Q8_0) fail("cache type ", type, " is unknown");
  return type == TILEQ_CACHE_F16 ? CacheType::kF16 : CacheType::kQ8_0;
}

Limits limits_of(const tileq_limits* limits) {
  return {.batch = given(limits, "limits")->batch,
          .outputs = limits->outputs,
          .context = limits->context,
          .sequences = limits->sequences,
          .keys = cache_type_of(limits->key_cache),
          .values = cache_type_of(limits->value_cache),
          .rewind = limits->rewind};
}

// The program refuses a count that is out of range before it reads the list.
template <class T>
std::span<const T> list_of(const T* data, int64_t count, int64_t width = 1) {
  return std::span(data, data == nullptr ? 0 : std::clamp(count, {}, kMaxContext) * width);
}

// How many floats those rows reach over.
int64_t reach_of(int64_t rows, int64_t width, int64_t stride) {
  if (stride < width) fail("a stride of ", stride, " is less than its rows' width of ", width);
  return rows < 1 ? 0 : checked_product(rows - 1, stride) + width;
}

void copy_rows(int64_t rows, int64_t width, const float* from, int64_t from_stride, float* to,
               int64_t to_stride) {
  for (int64_t row = 0; row < rows; ++row)
    std::copy_n(from + row * from_stride, width, to + row * to_stride);
}

void take_inputs(tileq_program& handle, const tileq_mixed_batch& batch) {
  if (batch.input_count != std::ssize(handle.inputs)) {
    fail("the batch needs ", handle.inputs.size(), " inputs, not ", batch.input_count);
  }
  const int64_t count = std::clamp(batch.count, {}, handle.most_tokens);
  float* place = handle.packed.data<float>();
  for (size_t i = 0; i < handle.inputs.size(); ++i) {
    const tileq_input_rows rows = given(batch.inputs, "inputs")[i];
    const int64_t width = handle.widths()[i];
    const bool is_dense = reach_of(count, width, rows.stride) == count * width;
    const bool stays = !handle.is_result(given(rows.data, "data")) && is_dense;
    if (!stays) copy_rows(count, width, rows.data, rows.stride, place, width);
    handle.inputs[i] = std::span(stays ? rows.data : place, count * width);
    place += count * width;
  }
}

State& state_of(const tileq_program* program) {
  return given(program, "program")->program->state();
}

}  // namespace

tileq_status tileq_program_create(const tileq_graph* graph, int64_t batch, int64_t outputs,
                                  int64_t context, uint32_t flags, int32_t threads,
                                  tileq_program** program) {
  const tileq_limits limits{batch, outputs, context, 1, context, TILEQ_CACHE_F16, TILEQ_CACHE_F16};
  return tileq_program_create_with(graph, &limits, flags, threads, program);
}

tileq_status tileq_program_create_with(const tileq_graph* graph, const tileq_limits* limits,
                                       uint32_t flags, int32_t threads, tileq_program** program) {
  return created(program, [&] {
    const Graph& built = graph_of(graph);
    const Limits own = limits_of(limits);
    const Flags wanted(flags);
    const auto backend =
        wanted.cuda ? cuda::make_backend(cuda::open_gpu(),
                                         cuda_options(wanted.precision, threads_of(threads)))
                    : cpu::make_backend({.threads = threads_of(threads),
                                         .precision = wanted.precision,
                                         .repack = !wanted.borrow});
    return std::make_unique<tileq_program>(backend->compile(built, own), own.batch);
  });
}

tileq_status tileq_program_share(const tileq_program* original, const tileq_limits* limits,
                                 tileq_program** program) {
  return created(program, [&] {
    const Limits own = limits_of(limits);
    return std::make_unique<tileq_program>(
        std::make_unique<Program>(*given(original, "original")->program, own), own.batch);
  });
}

void tileq_program_free(tileq_program* program) { delete program; }

tileq_status tileq_program_run(tileq_program* program, const tileq_batch* batch,
                               const float** result, int64_t* floats) {
  return guarded([&] {
    given(result, "result");
    given(floats, "floats");
    const int64_t width = given(program, "program")->widths().empty() ? 0 : program->widths()[0];
    const int64_t count = given(batch, "batch")->count;
    std::span<const float> rows = list_of(batch->rows, count, width);
    if (program->is_result(rows.data()) && count <= program->most_tokens) {
      std::ranges::copy(rows, program->packed.data<float>());
      rows = std::span(program->packed.data<float>(), rows.size());
    }
    program->result = program->program->run(
        {count, batch->position, batch->outputs, list_of(batch->tokens, count), rows});
    *result = program->result.data();
    *floats = std::ssize(program->result);
  });
}

tileq_status tileq_program_run_mixed(tileq_program* program, const tileq_mixed_batch* batch,
                                     float* out, int64_t stride, int64_t floats) {
  return guarded([&] {
    const Outline::Entry& last = given(program, "program")->program->outline().nodes.back();
    const int64_t count = given(batch, "batch")->count;
    const int64_t rows = last.rows(count, batch->outputs);
    if (rows > 0) {
      given(out, "out");
      if (const int64_t needed = reach_of(rows, last.width, stride); needed > floats)
        fail("the result needs ", needed, " floats, but `out` has ", floats);
    }
    take_inputs(*program, *batch);
    const auto result =
        program->program->run({.count = count,
                               .outputs = batch->outputs,
                               .tokens = list_of(batch->tokens, count),
                               .sequences = list_of(batch->sequences, count),
                               .positions = list_of(batch->positions, count),
                               .output_tokens = list_of(batch->output_tokens, batch->outputs),
                               .inputs = program->inputs});
    copy_rows(rows, last.width, result.data(), last.width, out, stride);
  });
}

tileq_status tileq_sequence_length(const tileq_program* program, int64_t sequence, int64_t* length,
                                   int64_t* earliest) {
  return guarded([&] {
    const Extent extent = state_of(program).extent(sequence);
    *given(length, "length") = extent.length;
    *given(earliest, "earliest") = extent.earliest;
  });
}

tileq_status tileq_sequence_cut(tileq_program* program, int64_t sequence, int64_t length) {
  return guarded([&] { state_of(program).cut(sequence, length); });
}

tileq_status tileq_sequence_copy(tileq_program* program, int64_t from, int64_t to) {
  return guarded([&] { state_of(program).copy(from, to); });
}

tileq_status tileq_sequence_save(const tileq_program* program, int64_t sequence, void* out,
                                 int64_t room, int64_t* bytes) {
  return guarded([&] {
    *given(bytes, "bytes") = state_of(program).saved_bytes(sequence);
    if (out == nullptr) return;
    if (room < *bytes) fail("the sequence needs ", *bytes, " bytes, but `out` has ", room);
    state_of(program).save(sequence, static_cast<uint8_t*>(out));
  });
}

tileq_status tileq_sequence_load(tileq_program* program, int64_t sequence, const void* data,
                                 int64_t bytes) {
  return guarded([&] {
    const auto* first = static_cast<const uint8_t*>(given(data, "data"));
    state_of(program).load(sequence, std::span(first, std::max<int64_t>(bytes, 0)));
  });
}
