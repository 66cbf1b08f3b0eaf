// The legacy form has no signature:
//
//   i32 entries
//   for each: i32 length, name, i32 calls, i32 count, f32 mean square * calls [count]
//   and perhaps: i32 chunks, i32 length, the name of the text
//
// The GGUF form has the tensors NAME.in_sum2 and NAME.counts, with a row for each expert.
#include <algorithm>
#include <cmath>

#include "base/placeholder.h"
#include "ggml/checksums.h"
#include "ggml/gguf.h"
#include "models/text/text.h"
#include "pipeline/calibrate/imatrix.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSums = ".in_sum2";
constexpr std::string_view kCounts = ".counts";
// The legacy form does not say how many tokens a call had. This is the peers' default.
constexpr double kCallTokens = 512;

std::vector<double> checked(const std::string& name, std::span<const float> values,
                            double factor = 1) {
  std::vector<double> result;
  for (const float value : values) {
    if (!std::isfinite(value) || value < 0)
      fail("value ", result.size(), " of the entry ", name, " is ", value);
    result.push_back(value * factor);
  }
  return result;
}

float to_stored(const std::string& name, double value) {
  const auto stored = static_cast<float>(value);
  if (!std::isfinite(stored))
    fail("the inputs of tensor ", name, " are not finite, or too large to save");
  return stored;
}

// The legacy form says neither how many experts there are nor what each saw. A router's entry tells
// the first, and an expert that saw nothing has means of exactly 1.
void count_experts(Imatrix& imatrix) {
  imatrix.counts_experts = false;
  for (auto& [name, entry] : imatrix.entries) {
    const std::string layer = name.substr(0, name.find(".ffn_"));
    const auto size_of = [&](const char* ending) {
      const auto found = imatrix.entries.find(layer + ending);
      return found == imatrix.entries.end() ? 0 : found->second.sums.size();
    };
    const size_t width = size_of(".ffn_gate_inp.weight");
    if (!name.ends_with("_exps.weight") || width == 0) continue;
    const size_t experts = size_of(".ffn_up_exps.weight") / width;
    if (experts == 0 || entry.sums.size() % experts != 0) continue;
    const double count = entry.counts[0];
    const size_t length = entry.sums.size() / experts;
    entry.counts.assign(experts, count);
    for (size_t expert = 0; expert < experts; ++expert) {
      const auto own = std::span(entry.sums).subspan(expert * length, length);
      if (std::ranges::count(own, count) != std::ssize(own)) continue;
      std::ranges::fill(own, 0);
      entry.counts[expert] = 0;
    }
  }
}

Imatrix read_legacy(std::string_view bytes) {
  ByteReader reader(bytes);
  const auto count = [&](const char* what, int64_t least, int64_t most) {
    const int64_t value = reader.number<int32_t>();
    if (value < least || value > most)
      fail("it is no imatrix, or is damaged: ", what, " is ", value);
    return value;
  };
  Imatrix imatrix;
  for (int64_t left = count("the number of entries", 1, kMaxTensors); left > 0; --left) {
    const std::string name(reader.take(count("the length of a name", 1, kMaxNameBytes)));
    const auto calls =
        static_cast<double>(std::max<int64_t>(1, count("a number of calls", 0, INT32_MAX)));
    const std::string_view stored =
        reader.take(sizeof(float) * count("a number of values", 1, INT32_MAX));
    std::vector<float> values(stored.size() / sizeof(float));
    std::memcpy(values.data(), stored.data(), stored.size());
    if (imatrix.entries.contains(name)) fail("the entry ", name, " is there twice");
    imatrix.entries[name] = {checked(name, values, kCallTokens), {calls * kCallTokens}};
  }
  if (reader.remaining() > 0) imatrix.chunks = count("the number of chunks", 0, INT32_MAX);
  if (reader.remaining() > 0)
    imatrix.datasets.emplace_back(reader.take(count("the length of a name", 0, INT32_MAX)));
  if (reader.remaining() > 0)
    fail("it is damaged: it should end at byte ", reader.position(), ", but has ", bytes.size());
  count_experts(imatrix);
  return imatrix;
}

Imatrix read_gguf_form(const ModelData& data) {
  Imatrix imatrix;
  for (const Tensor& sums : data.tensors()) {
    if (!sums.name.ends_with(kSums) || sums.name == kSums) continue;
    const std::string name = sums.name.substr(0, sums.name.size() - kSums.size());
    const Tensor& counts = data.tensor(concat(name, kCounts));
    if (sums.weights() % counts.weights() != 0) {
      fail("the entry ", name, " has ", sums.weights(), " values for ", counts.weights(),
           " counts");
    }
    const Imatrix::Entry& entry =
        imatrix.entries[name] = {checked(name, sums.decode(0, sums.rows())),
                                 checked(counts.name, counts.decode(0, counts.rows()))};
    for (size_t j = 0; j < entry.sums.size(); ++j) {
      if (entry.sums[j] > 0 && entry.counts[j / (entry.sums.size() / entry.counts.size())] == 0)
        fail("it is damaged: the entry ", name, " has sums, but counts no token");
    }
  }
  if (imatrix.entries.empty()) fail("it is a GGUF file, but no imatrix");
  if (const Verification result = verify_checksums(data); !result.problems.empty())
    fail(result.problems[0]);
  const Metadata& keys = data.metadata;
  if (keys.find("imatrix.datasets") != nullptr)
    imatrix.datasets = keys.texts("imatrix.datasets", kMaxKeys);
  imatrix.chunks = keys.integer("imatrix.chunk_count", 0, INT32_MAX, 0);
  imatrix.chunk_size = keys.integer("imatrix.chunk_size", 0, INT32_MAX, imatrix.chunk_size);
  return imatrix;
}

std::string legacy_bytes(const Imatrix& imatrix) {
  std::string bytes;
  const auto append_count = [&](size_t count) {
    append_number(bytes, static_cast<int32_t>(count));
  };
  const auto append_name = [&](const std::string& name) {
    append_count(name.size());
    bytes += name;
  };
  append_count(imatrix.entries.size());
  for (const auto& [name, entry] : imatrix.entries) {
    const double calls =
        std::clamp<double>(std::round(std::ranges::max(entry.counts) / kCallTokens), 1, INT32_MAX);
    append_name(name);
    append_count(static_cast<size_t>(calls));
    append_count(entry.sums.size());
    for (size_t j = 0; j < entry.sums.size(); ++j) {
      const double count = entry.counts[j / (entry.sums.size() / entry.counts.size())];
      append_number(bytes, to_stored(name, count > 0 ? entry.sums[j] * (calls / count) : calls));
    }
  }
  append_count(imatrix.chunks);
  append_name(imatrix.datasets.empty() ? "" : imatrix.datasets[0]);
  return bytes;
}

ModelData gguf_form(const Imatrix& imatrix) {
  ModelData data;
  data.metadata.set("general.type", Value::text("imatrix"));
  std::vector<std::string> datasets = imatrix.datasets;
  for (std::string& name : datasets) name = printable(name);  // GGUF's strings are UTF-8.
  data.metadata.set("imatrix.datasets", Value::array(datasets));
  data.metadata.set("imatrix.chunk_count", Value::u32(imatrix.chunks));
  data.metadata.set("imatrix.chunk_size", Value::u32(imatrix.chunk_size));
  for (const auto& [name, entry] : imatrix.entries) {
    const int64_t parts = std::ssize(entry.counts);
    const auto add = [&](const std::string& tensor, const std::vector<double>& values) {
      std::vector<float> stored;
      stored.reserve(values.size());
      for (const double value : values) stored.push_back(to_stored(tensor, value));
      data.add(tensor_in_memory(tensor, {std::ssize(values) / parts, parts}, stored));
    };
    add(concat(name, kSums), entry.sums);
    add(concat(name, kCounts), entry.counts);
  }
  return data;
}

}  // namespace

Imatrix read_imatrix(const fs::path& path) {
  const MappedFile file(path);
  concerning(path.string(), [&] { refuse_placeholder(file.text()); });
  if (!file.text().starts_with("GGUF")) {
    Imatrix imatrix = concerning(path.string(), [&] { return read_legacy(file.text()); });
    file.check_unchanged();
    return imatrix;
  }
  const ModelData data = read_gguf(path);
  return concerning(path.string(), [&] { return read_gguf_form(data); });
}

void write_imatrix(const Imatrix& imatrix, const fs::path& path, ImatrixForm form,
                   std::span<const fs::path> inputs) {
  if (form == ImatrixForm::kGguf) {
    ModelData data = gguf_form(imatrix);
    data.files.assign(inputs.begin(), inputs.end());
    return write_gguf(data, path);
  }
  write_whole_file(path, legacy_bytes(imatrix), inputs);
}

}  // namespace tileq
