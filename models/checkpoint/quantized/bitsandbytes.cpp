// bitsandbytes' NF4 and FP4. The matrix is flattened before it is cut into blocks, so a block may
// cross rows. Our groups are then the largest that never cross a block, and repeat its scale.
#include <numeric>

#include "base/arithmetic.h"
#include "models/checkpoint/quantized/module_parts.h"
#include "quants/decode.h"
#include "quants/encode.h"

namespace tileq {
namespace {

struct State {
  Alphabet alphabet = Alphabet::kNf4;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t block = 0;
  int64_t nested_block = 0;  // Zero unless the scales are quantized too.
  float nested_offset = 0;
  Element nested_type = Element::kFloat32;
};

int64_t read_size(const Json& value, const char* key) {
  const auto size = required<int64_t>({{key, value}}, key);
  if (size < 1 || size > kMaxRowWeights) fail("'", key, "' must be from 1 to ", kMaxRowWeights);
  return size;
}

State read_state(const Part& part) {
  return concerning_json("tensor " + part.name, [&] {
    const Json json = parse_json({reinterpret_cast<const char*>(part.at(0)),
                                  reinterpret_cast<const char*>(part.at(part.count()))});
    const Json& shape = member(json, "shape");
    if (!shape.is_array() || shape.size() != 2) fail("'shape' is not that of a matrix");
    State state{part.name.ends_with("nf4") ? Alphabet::kNf4 : Alphabet::kFp4,
                read_size(shape[0], "shape"), read_size(shape[1], "shape"),
                read_size(member(json, "blocksize"), "blocksize")};
    if (!json.contains("nested_blocksize")) return state;
    state.nested_block = read_size(member(json, "nested_blocksize"), "nested_blocksize");
    state.nested_offset = required<float>(json, "nested_offset");
    const auto type = value_or<std::string>(json, "nested_dtype", "float32");
    if (type == "float16") state.nested_type = Element::kFloat16;
    if (type == "bfloat16") state.nested_type = Element::kBfloat16;
    return state;
  });
}

// bitsandbytes itself decodes with its own table, whatever the file says.
void check_levels(const Part& table, const RealLevels& levels) {
  const Element type = table.expect_shape({16}).float_type();
  for (int code = 0; code < 16; ++code) {
    const float level = load_float(type, table.at(code));
    if (!(std::fabs(level - levels.exact[code]) <= (type == Element::kFloat32 ? 1e-6F : 4e-3F))) {
      table.refuse("level ", code, " is ", level, ", not ", levels.exact[code],
                   "; tileq reads only bitsandbytes' own NF4 and FP4 levels");
    }
  }
}

// The scale of each block. Adds the parts that it reads to `sources`.
std::function<float(int64_t block)> scale_reader(ModuleParts& parts, const State& state,
                                                 std::vector<Part>& sources) {
  const int64_t blocks = ceil_div(state.rows * state.columns, state.block);
  const Part absmax = parts.take("weight.absmax");
  sources.push_back(absmax);
  if (absmax.shape.size() == 2) {
    absmax.refuse(
        "bitsandbytes rounded and transposed it when the model ran on a CPU; quantize the "
        "model again, and save it before running it");
  }
  absmax.expect_shape({blocks});
  if (state.nested_block == 0) {
    return [absmax, type = absmax.float_type()](int64_t block) {
      return load_float(type, absmax.at(block));
    };
  }
  if (absmax.dtype != "U8")
    absmax.refuse("its type is ", absmax.dtype, ", but nested scales are U8");
  const Part book = parts.take("weight.nested_quant_map").expect_shape({256});
  const Part upper =
      parts.take("weight.nested_absmax").expect_shape({ceil_div(blocks, state.nested_block)});
  return [=, book_type = book.float_type(), upper_type = upper.float_type()](int64_t block) {
    const float product = load_float(book_type, book.at(*absmax.at(block))) *
                          load_float(upper_type, upper.at(block / state.nested_block));
    return rounded_to(state.nested_type,
                      rounded_to(state.nested_type, product) + state.nested_offset);
  };
}

// The first of each pair is in the high nibble.
void read_codes(const uint8_t* bytes, int64_t first, std::span<uint8_t> codes) {
  bytes += first / 2;
  if (first % 2 != 0) {
    codes[0] = *bytes++ & 15;
    codes = codes.subspan(1);
  }
  for (size_t i = 0; i < codes.size() / 2; ++i) {
    codes[2 * i] = bytes[i] >> 4;
    codes[2 * i + 1] = bytes[i] & 15;
  }
  if (codes.size() % 2 != 0) codes.back() = bytes[codes.size() / 2] >> 4;
}

}  // namespace

Tensor import_bitsandbytes(ModuleParts& parts, const QuantizationConfig& /*config*/) {
  const std::optional<Part> nf4 = parts.take_if_there("weight.quant_state.bitsandbytes__nf4");
  const State state = read_state(nf4 ? *nf4 : parts.take("weight.quant_state.bitsandbytes__fp4"));
  const auto group = static_cast<int>(std::gcd(state.columns, state.block));
  const Grouping grouping{state.alphabet, group, Element::kFloat32};
  check_levels(parts.take("weight.quant_map"), grouped_format(grouping).coding.get<RealLevels>());

  if (group < state.block) {
    parts.doubt =
        concat("its blocks of ", state.block, " cross rows, so a scale is stored for every ", group,
               ", which makes it larger than in the checkpoint");
  }

  // Whatever its type, only its bytes count.
  const Part codes = parts.take("weight");
  std::vector<Part> sources = {codes};
  const auto scale_of = scale_reader(parts, state, sources);
  codes.expect_shape({ceil_div(state.rows * state.columns, int64_t{2} * codes.element_bytes), 1});
  return parts.tensor(grouping, state.columns, state.rows, {}, std::move(sources),
                      [=](int64_t first, std::span<GroupedRow> rows) {
                        int64_t index = first * state.columns;
                        for (GroupedRow& row : rows) {
                          read_codes(codes.at(0), index, row.codes);
                          for (float& scale : row.scales) {
                            scale = scale_of(index / state.block);
                            index += group;
                          }
                        }
                      });
}

}  // namespace tileq
