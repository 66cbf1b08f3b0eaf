// GPTQ, and the two other layouts of the same weights: scale * (code - zero point). For N rows of K
// columns in G groups, with fields packed along the axis that is starred:
//
//                      codes     zero points  scales
//   GPTQ               [K*, N]   [G, N*]      [G, N]
//   AWQ's GEMM         [K, N*]   [G, N*]      [G, N]    A word's fields are interleaved.
//   pack-quantized     [N, K*]   [N*, G]      [N, G]
#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "models/checkpoint/quantized/module_parts.h"
#include "quants/decode.h"

namespace tileq {
namespace {

using Zeros = QuantizationConfig::Zeros;

// The field of `bits` that starts at bit `at` of a run of words that lie `stride` apart.
int field_at(const Part& part, int64_t first_word, int64_t stride, int64_t at, int bits) {
  const auto byte = [&](int64_t i) {
    return part.at(first_word + i / part.element_bytes * stride)[i % part.element_bytes];
  };
  const int two_bytes = byte(at / 8) | (at % 8 + bits > 8 ? byte(at / 8 + 1) << 8 : 0);
  return two_bytes >> (at % 8) & ((1 << bits) - 1);
}

int64_t words_for(int64_t fields, int bits, const Part& packed) {
  return ceil_div(fields * bits, packed.word_bits());
}

// The width at which `fields` fill that many of its words.
int bits_of(const Part& packed, int64_t words, int64_t fields) {
  for (const int bits : {4, 8, 2, 3}) {
    if (words_for(fields, bits, packed.expect_integers()) == words) return bits;
  }
  packed.refuse(
      "it packs ", fields, " values into ", words * packed.word_bits(),
      " bits, but tileq reads 2, 3, 4 and 8 bits for each; use a checkpoint of one of those");
}

struct Groups {
  int size = kWholeRow;
  std::vector<int32_t> order{};
};

// The count alone does not give the size, since the last group may be short.
Groups groups_from_config(const QuantizationConfig& config, const Part& scales, int64_t groups,
                          int64_t columns) {
  if (groups == 1) return {};
  std::vector<int64_t> sizes;
  std::ranges::copy_if(config.group_sizes, std::back_inserter(sizes), [&](int64_t size) {
    return size > 0 && size < columns && ceil_div(columns, size) == groups;
  });
  if (sizes.size() != 1) {
    scales.refuse("it has ", groups, " groups for ", columns, " columns, which ",
                  sizes.empty() ? "no" : "more than one",
                  " group_size in the config gives; correct the config");
  }
  return {static_cast<int>(sizes[0])};
}

Groups groups_from_indices(const Part& part, int64_t groups) {
  const std::vector<int64_t> indices = part.integers();
  std::vector<int64_t> members(groups);
  for (size_t j = 0; j < indices.size(); ++j) {
    if (indices[j] < 0 || indices[j] >= groups) {
      part.refuse("it puts column ", j, " in group ", indices[j], ", but the groups are 0 to ",
                  groups - 1, "; the checkpoint is damaged, so fetch or make it again");
    }
    ++members[indices[j]];
  }
  for (int64_t g = 1; g < groups; ++g) {
    if (members[g] == members[0] || (g == groups - 1 && members[g] > 0 && members[g] < members[0]))
      continue;
    part.refuse("group ", g, " has ", members[g], " columns and group 0 has ", members[0],
                ", but only the last may be short; fetch or make the checkpoint again");
  }
  Groups result{groups == 1 ? kWholeRow : static_cast<int>(members[0])};
  if (std::ranges::is_sorted(indices)) return result;
  result.order.resize(indices.size());
  std::iota(result.order.begin(), result.order.end(), 0);
  std::ranges::sort(result.order, {}, [&](int32_t j) { return std::pair(indices[j], j); });
  return result;
}

// Without it, act-order's weights would be silently wrong.
std::optional<Part> take_indices(ModuleParts& parts, const QuantizationConfig& config,
                                 const std::string& name, int64_t groups) {
  return config.act_order && groups > 1 ? parts.take(name) : parts.take_if_there(name);
}

struct Module {
  int64_t columns;
  int64_t rows;
  int bits;
  Groups groups;
  Part codes;
  Part scales;
  std::optional<Part> zeros;
  bool scales_by_row = false;
  std::function<int(int64_t group, int64_t row)> zero{};  // Empty if all are the middle code.
  ModuleParts::ReadTerms read_codes{};
};

// How many zero points there are of each value.
std::array<int64_t, 256> count_zeros(const Module& module) {
  std::array<int64_t, 256> counts{};
  if (!module.zeros || !module.zero) return counts;
  for (int64_t g = 0; g < module.scales.count() / module.rows; ++g) {
    for (int64_t row = 0; row < module.rows; ++row) ++counts[module.zero(g, row)];
  }
  module.zeros->release();
  return counts;
}

// Zero points are kept only if they tell something.
Tensor tensor_of(const ModuleParts& parts, const Module& module,
                 const std::array<int64_t, 256>& zero_counts) {
  const bool has_zeros = module.zero && zero_counts[1 << (module.bits - 1)] < module.scales.count();
  const Element type = module.scales.float_type();
  std::vector<Part> sources = {module.codes, module.scales};
  if (module.zeros) sources.push_back(*module.zeros);
  return parts.tensor({uniform_alphabet(module.bits), module.groups.size, type, has_zeros},
                      module.columns, module.rows, module.groups.order, std::move(sources),
                      [=](int64_t first, std::span<GroupedRow> rows) {
                        module.read_codes(first, rows);
                        const int64_t groups = std::ssize(rows[0].scales);
                        for (int64_t g = 0; g < groups; ++g) {
                          for (int64_t n = first; n < first + std::ssize(rows); ++n) {
                            const int64_t index =
                                module.scales_by_row ? n * groups + g : g * module.rows + n;
                            rows[n - first].scales[g] = load_float(type, module.scales.at(index));
                            if (has_zeros)
                              rows[n - first].zeros[g] = static_cast<uint8_t>(module.zero(g, n));
                          }
                        }
                      });
}

// A row's words, from the top down, are one stream of bits.
ModuleParts::ReadTerms column_reader(const Part& codes, int bits) {
  return [=](int64_t first, std::span<GroupedRow> rows) {
    const int64_t size = codes.element_bytes;
    const int64_t length = codes.shape[0] * size;
    std::vector<uint8_t> streams(rows.size() * length);
    for (int64_t word = 0; word < codes.shape[0]; ++word) {
      const uint8_t* from = codes.row(word) + first * size;
      for (int64_t r = 0; r < std::ssize(rows); ++r) {
        uint8_t* to = &streams[r * length + word * size];
        // The constant size of the usual case makes it one move.
        size == 4 ? std::memcpy(to, from + r * 4, 4) : std::memcpy(to, from + r * size, size);
      }
    }
    for (int64_t r = 0; r < std::ssize(rows); ++r)
      unpack_fields(&streams[r * length], bits, rows[r].codes);
  };
}

int gptq_zero(const Part& zeros, Zeros rule, int bits, int64_t group, int64_t row) {
  const int last = (1 << bits) - 1;
  const auto stored = [&](int64_t n) {
    return field_at(zeros, group * zeros.shape[1], 1, n * bits, bits);
  };
  if (rule == Zeros::kAsTheyAre) return stored(row);
  int carry = 0;
  if (rule == Zeros::kLessOneWords && bits != 3) {
    // A lower field that is full carries, and one that is a step short of full passes a carry on.
    const int64_t lowest = row - row % (zeros.word_bits() / bits);
    int64_t n = row - 1;
    while (n >= lowest && stored(n) == last - 1) --n;
    carry = n >= lowest && stored(n) == last ? 1 : 0;
  }
  return (stored(row) + 1 + carry) & last;
}

int awq_field(const Part& packed, int64_t line, int64_t row) {
  const int64_t nibble = row % 2 * 4 + row % 8 / 2;
  return packed.row(line)[row / 8 * 4 + nibble / 2] >> (nibble % 2 * 4) & 15;
}

}  // namespace

Tensor import_gptq(ModuleParts& parts, const QuantizationConfig& config) {
  const Part scales = parts.take("scales").expect_shape({-1, -1});
  const int64_t groups = scales.shape[0];
  const int64_t rows = scales.shape[1];
  const Part zeros = parts.take("qzeros").expect_shape({groups, -1});
  const Part codes = parts.take("qweight").expect_integers().expect_shape({-1, rows});
  const std::optional<Part> indices = take_indices(parts, config, "g_idx", groups);
  const int bits = bits_of(zeros, zeros.shape[1], rows);
  const int64_t columns = indices ? indices->count() : codes.shape[0] * codes.word_bits() / bits;
  codes.expect_shape({words_for(columns, bits, codes), rows});

  Module module{columns,
                rows,
                bits,
                indices ? groups_from_indices(*indices, groups)
                        : groups_from_config(config, scales, groups, columns),
                codes,
                scales,
                zeros};
  module.read_codes = column_reader(codes, bits);
  module.zero = [zeros, rule = config.zeros, bits](int64_t group, int64_t row) {
    return gptq_zero(zeros, rule, bits, group, row);
  };
  const auto counts = count_zeros(module);
  const bool is_v2 = config.zeros == Zeros::kAsTheyAre;
  if (config.symmetric && counts[(1 << (bits - 1)) + (is_v2 ? -1 : 1)] == scales.count()) {
    parts.doubt = concat("the zero points are those of a symmetric '", is_v2 ? "gptq" : "gptq_v2",
                         "' checkpoint, and are read as such, though the config says otherwise");
    module.zero = {};
  } else if (!is_v2 && !config.keeps_low_zeros && counts[0] > 0) {
    parts.doubt =
        "some zero points are 0. AutoGPTQ and older auto-round spoiled the neighbours of those as "
        "they saved them, so a few groups may be wrong";
  }
  return tensor_of(parts, module, counts);
}

Tensor import_awq(ModuleParts& parts, const QuantizationConfig& config) {
  const Part scales = parts.take("scales").expect_shape({-1, -1});
  const int64_t groups = scales.shape[0];
  const int64_t rows = scales.shape[1];
  const Part codes = parts.take("qweight").expect_integers().expect_shape({-1, ceil_div(rows, 8)});
  const Part zeros = parts.take("qzeros").expect_shape({groups, ceil_div(rows, 8)});
  for (const Part* part : {&codes, &zeros}) {
    if (part->dtype != "I32") part->refuse("its type is ", part->dtype, ", but AWQ's GEMM has I32");
  }
  const int64_t columns = codes.shape[0];

  Module module{columns, rows,   4,    groups_from_config(config, scales, groups, columns),
                codes,   scales, zeros};
  module.zero = [zeros](int64_t group, int64_t row) { return awq_field(zeros, group, row); };
  module.read_codes = [codes](int64_t first, std::span<GroupedRow> terms) {
    for (int64_t j = 0; j < codes.shape[0]; ++j) {
      for (int64_t r = 0; r < std::ssize(terms); ++r) {
        terms[r].codes[j] = static_cast<uint8_t>(awq_field(codes, j, first + r));
      }
    }
  };
  return tensor_of(parts, module, count_zeros(module));
}

Tensor import_pack_quantized(ModuleParts& parts, const QuantizationConfig& config) {
  const Part shape = parts.take("weight_shape").expect_shape({2});
  const int64_t rows = shape.integers()[0];
  const int64_t columns = shape.integers()[1];
  if (rows < 1 || columns < 1 || columns > kMaxRowWeights) {
    shape.refuse("it gives ", rows, " rows of ", columns, ", which is no matrix's shape");
  }
  const Part codes = parts.take("weight_packed").expect_shape({rows, -1});
  const Part scales = parts.take("weight_scale");
  if (scales.count() == 1 && rows > 1) refuse_scale_strategy("tensor " + scales.name, "tensor");
  scales.expect_shape({rows, -1});
  const int64_t groups = scales.shape[1];
  const int bits = bits_of(codes, codes.shape[1], columns);
  const std::optional<Part> indices = take_indices(parts, config, "weight_g_idx", groups);

  Module module{columns,
                rows,
                bits,
                indices ? groups_from_indices(indices->expect_shape({columns}), groups)
                        : groups_from_config(config, scales, groups, columns),
                codes,
                scales,
                config.asymmetric ? parts.take("weight_zero_point")
                                  : parts.take_if_there("weight_zero_point"),
                true};
  if (module.zeros && module.zeros->dtype == "I8") {
    // Before version 0.9.4 they were signed, and not packed.
    const Part& zeros = module.zeros->expect_shape({rows, groups});
    module.zero = [zeros, bits](int64_t group, int64_t row) {
      const int zero = load_as<int8_t>(zeros.row(row) + group) + (1 << (bits - 1));
      if (zero >> bits != 0)
        zeros.refuse("row ", row, " has a zero point wider than ", bits, " bits");
      return zero;
    };
  } else if (module.zeros) {
    const Part& zeros = module.zeros->expect_integers();
    zeros.expect_shape({words_for(rows, bits, zeros), groups});
    module.zero = [zeros, bits](int64_t group, int64_t row) {
      return field_at(zeros, group, zeros.shape[1], row * bits, bits);
    };
  }
  module.read_codes = [codes, bits](int64_t first, std::span<GroupedRow> terms) {
    for (int64_t r = 0; r < std::ssize(terms); ++r)
      unpack_fields(codes.row(first + r), bits, terms[r].codes);
  };
  Tensor tensor = tensor_of(parts, module, count_zeros(module));
  if (bits == 4) tensor.published_as = "int4";
  return tensor;
}

}  // namespace tileq
