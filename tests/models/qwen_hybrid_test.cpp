// What families_test.cpp does not show of Qwen3-Next and Qwen3.5.
#include "backends/cpu/backend.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/columns.h"
#include "models/engines.h"
#include "quants/grouped.h"
#include "tests/models/edited_weights.h"
#include "tests/models/families.h"
#include "tools/bench/model_bench.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("families");

ModelData with_config(const Folder& folder, const std::string& name, const Json& changes) {
  fs::remove_all(folder / "edited");
  fs::copy(data_path("families/" + name), folder / "edited");
  edit_json(folder / "edited/config.json", [&](Json& config) {
    (config.contains("text_config") ? config["text_config"] : config).update(changes);
  });
  return open_model(folder / "edited", Need::kWeights);
}

// `count` rows from `first` of a tensor, by the end of its name.
struct Piece {
  std::string stem;
  int64_t first;
  int64_t count;
};

// In each layer that has them, the pieces' tensors become one.
ModelData joined(const ModelData& model, const std::string& stem,
                 const std::vector<Piece>& pieces) {
  ModelData result;
  result.metadata = model.metadata;
  for (const Tensor& tensor : model.tensors()) {
    const auto is_source = [&](const Piece& piece) {
      return tensor.name.ends_with(concat('.', piece.stem, ".weight"));
    };
    if (std::ranges::none_of(pieces, is_source)) result.add(tensor);
    if (!is_source(pieces[0])) continue;
    const std::string layer = tensor.name.substr(0, tensor.name.find(pieces[0].stem));
    std::vector<float> values;
    for (const Piece& piece : pieces) {
      const Tensor& source = model.tensor(concat(layer, piece.stem, ".weight"));
      std::ranges::copy(source.decode(piece.first, piece.count), std::back_inserter(values));
    }
    result.add(tensor_in_memory(concat(layer, stem, ".weight"),
                                {tensor.columns(), std::ssize(values) / tensor.columns()}, values));
  }
  return result;
}

TEST_CASE("a delta net's projections may be joined as other converters join them") {
  const ModelData dense = fixture("qwen3.5");
  const ModelData pairs =
      joined(joined(dense, "attn_qkv_gate", {{"attn_qkv", 0, 160}, {"attn_gate", 0, 96}}),
             "ssm_beta_alpha", {{"ssm_beta", 0, 6}, {"ssm_alpha", 0, 6}});
  CHECK(pairs.tensors().size() == dense.tensors().size() - 6);
  CHECK(logits(pairs) == logits(dense));

  const ModelData next = fixture("qwen3-next");
  std::vector<Piece> pieces;
  for (const int64_t head : {0, 1}) {
    pieces.insert(pieces.end(), {{"attn_qkv", 16 * head, 16},
                                 {"attn_qkv", 32 + 16 * head, 16},
                                 {"attn_qkv", 64 + 48 * head, 48},
                                 {"attn_gate", 48 * head, 48}});
  }
  const ModelData old = joined(next, "ssm_in", pieces);
  CHECK(old.find("blk.0.ssm_in.weight") != nullptr);
  CHECK(logits(old) == logits(next));
}

TEST_CASE("a list of recurrent layers overrides the interval, and a prediction layer is skipped") {
  ModelData model = fixture("qwen3.5");
  const std::vector<float> expected = logits(model);
  const auto list = [&](const std::vector<bool>& flags) {
    std::vector<Value> values;
    for (const bool flag : flags) values.push_back(Value::flag(flag));
    model.metadata.set("qwen35.attention.recurrent_layers", Value::array(ValueType::kBool, values));
  };
  model.metadata.set("qwen35.full_attention_interval", Value::u32(2));
  model.metadata.set("qwen35.block_count", Value::u32(5));
  model.metadata.set("qwen35.nextn_predict_layers", Value::u32(1));
  model.add(tensor_in_memory("blk.4.nextn.enorm.weight", {32}, gaussian(32, 1)));
  list({true, true, true, false, false});
  CHECK(logits(model) == expected);
  list({true, true});
  check_refused("it has 2 entries, for 4 layers", [&] { logits(model); });
}

TEST_CASE("the chunked delta rule gives a model the logits of the recurrent one") {
  for (const char* name : {"qwen3-next", "qwen3.5"}) {
    const ModelData model = fixture(name);
    // The KV cache rounds to fp16, which magnifies the odd difference.
    CHECK(relative_difference(logits(model, Precision::kFast), logits(model)) < 1e-4);
  }
}

TEST_CASE("settings of a delta net that tileq cannot follow are refused by name") {
  const Folder folder;
  const Json refused = {{"attn_output_gate", false},
                        {"output_gate_type", "sigmoid"},
                        {"mlp_only_layers", {1}},
                        {"decoder_sparse_step", 2},
                        {"linear_num_value_heads", 5},
                        {"linear_key_head_dim", 257},
                        {"linear_conv_kernel_dim", 1},
                        {"full_attention_interval", 0},
                        {"layer_types", {"linear_attention"}}};
  for (const auto& item : refused.items()) {
    check_refused(item.key(), [&] {
      with_config(folder, "qwen3-next", {{item.key(), item.value()}});
    });
  }
  for (const char* name : {"qwen3-next", "qwen3.5"}) {
    check_refused("the model's settings call for", [&] {
      with_config(folder, name, {{"linear_num_value_heads", 12}});
    });
  }
  for (const auto& [key, value] : {std::pair{"qwen35.ssm.inner_size", 97},
                                   {"qwen35.ssm.group_count", 4},
                                   {"qwen35.ssm.time_step_rank", 0}}) {
    ModelData model = fixture("qwen3.5");
    model.metadata.set(key, Value::u32(value));
    check_refused(key, [&] { logits(model); });
  }
}

TEST_CASE("RoPE's sections are kept, unless other engines would leave pairs unturned by them") {
  const Folder folder;
  const auto written = [&](const Json& sections) {
    return with_config(folder, "qwen3.5", {{"rope_parameters", {{"mrope_section", sections}}}})
        .metadata.integers("qwen35.rope.dimension_sections", 4);
  };
  CHECK(written({2, 1, 1}) == std::vector<int64_t>{2, 1, 1, 0});
  CHECK(written({1, 3, 0}) == std::vector<int64_t>{11, 11, 10, 0});
}

TEST_CASE("pieces of columns move without changing a weight, and grouped formats stay") {
  const std::vector<int64_t> sources = {0, 3, 1, 4, 2, 5};
  for (const int64_t piece : {16, 64}) {
    const int64_t columns = 6 * piece;
    std::vector<Tensor> matrices;
    for (const Format* format :
         {&format_named("BF16"), &format_named("Q4_0"), &grouped_format({.group_weights = 32}),
          &grouped_format({}), &grouped_format({.group_weights = 32, .has_zeros = true})}) {
      matrices.push_back(random_bits(*format, columns, 3, 1));
    }
    for (int32_t j = 0; j < columns; ++j)
      matrices.back().column_order.push_back(static_cast<int32_t>(j * 7 % columns));
    for (const Tensor& matrix : matrices) {
      CAPTURE(concat(matrix.format->name, " in pieces of ", piece));
      const Tensor moved = with_column_pieces(matrix, sources);
      check_shape(moved);
      const std::vector<float> before = matrix.decode(1, 2);
      std::vector<float> expected;
      for (int64_t j = 0; j < 2 * columns; ++j)
        expected.push_back(before[j - j % columns + sources[j / piece % 6] * piece + j % piece]);
      CHECK(moved.decode(1, 2) == expected);
      CHECK((moved.format == matrix.format) == (piece == 64 || matrix.format->name != "Q4_0"));
    }
  }
}

TEST_CASE("a benchmark returns a recurrent model to its depth for each repetition") {
  const SpeedTest test{.prompt = 9, .generated = 2, .depth = 5, .sequences = 2};
  const auto state_after = [&](int repetitions) {
    Context model(fixture("qwen3.5"), *cpu::make_backend({}), {32, 2, test.context(), 2});
    CHECK(std::ssize(time_test(model, test, repetitions).seconds) == repetitions);
    CHECK(model.state().extent(1).length == test.context());
    return model.state().save(1);
  };
  CHECK(state_after(3) == state_after(1));
}

TEST_CASE("other engines run a delta net only if its keys and values are of one size") {
  ModelData model = fixture("qwen3.5");
  const int64_t heads = model.metadata.integer("qwen35.ssm.time_step_rank", 1, 99);
  const int64_t size = model.metadata.integer("qwen35.ssm.state_size", 1, 99);
  for (const int64_t value_size : {size, 2 * size}) {
    model.metadata.set("qwen35.ssm.inner_size", Value::u32(heads * value_size));
    CHECK(runs_in(Engine::kLlamaCpp, model) == (value_size == size));
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
