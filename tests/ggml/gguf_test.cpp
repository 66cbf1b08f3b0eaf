#include <fstream>
#include <random>

#include "ggml/checksums.h"
#include "ggml/gguf.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("gguf");

ModelData sample_model() {
  ModelData model;
  model.metadata.set("count", Value::u32(7));
  model.metadata.set("name", Value::text("naïve"));
  model.metadata.set("words", Value::array(std::vector<std::string>{"a", "", "bc"}));
  for (const char* type : {"IQ4_KS", "Q3_K", "F16"}) {
    Tensor tensor = random_bits(format_named(type), 256, 3, 1);
    tensor.name = concat("t:", type);
    model.add(tensor);
  }
  return model;
}

// A file built field by field, so that any field can be wrong.
struct Draft {
  uint32_t version = 3;
  uint64_t tensor_count = 1;
  uint64_t key_count = 0;
  std::string keys{};
  std::vector<uint64_t> shape = {32, 2};
  uint32_t type = 0;
  uint64_t offset = 0;

  template <class... Fields>
  Draft& key(const std::string& name, Fields... fields) {
    ++key_count;
    append_text(keys, name);
    (append_number(keys, fields), ...);
    return *this;
  }

  std::string header() const {
    std::string bytes = "GGUF";
    append_number(bytes, version);
    append_number(bytes, tensor_count);
    append_number(bytes, key_count);
    bytes += keys;
    append_text(bytes, "w");
    append_number(bytes, static_cast<uint32_t>(shape.size()));
    for (const uint64_t size : shape) append_number(bytes, size);
    append_number(bytes, type);
    append_number(bytes, offset);
    return bytes + std::string(-bytes.size() % 32, '\0');
  }

  ModelData open() const {
    const Folder folder;
    write_file(folder / "f", header() + std::string(512, '\0'));
    return read_gguf(folder / "f");
  }
};

TEST_CASE("keys and tensors survive writing and reading, at any alignment and thread count") {
  const Folder folder;
  for (const int alignment : {1, 32, 4096}) {
    ModelData model = sample_model();
    model.metadata.set("general.alignment", Value::u32(alignment));
    write_gguf(model, folder / "a", 1);
    write_gguf(model, folder / "b", 5);
    CHECK(read_file(folder / "a") == read_file(folder / "b"));
    const ModelData copy = read_gguf(folder / "a");
    for (const auto& entry : model.metadata.entries()) {
      CHECK(*copy.metadata.find(entry.first) == entry.second);
    }
    for (const Tensor& tensor : model.tensors()) {
      CHECK(copy.tensor(tensor.name).shape == tensor.shape);
      CHECK(copy.tensor(tensor.name).read(1, 2) == tensor.read(1, 2));
    }
    CHECK(verify_tensors(copy).matched == 3);
  }
}

TEST_CASE("values of every kind are read, and written back as they came") {
  using enum ValueType;
  const Folder folder;
  Draft draft{.version = 2};
  draft.key("i8", kI8, int8_t{-3})
      .key("u16", kU16, uint16_t{65535})
      .key("f64", kF64, 0.1)
      .key("bool", kBool, true);
  draft.key("nested", kArray, kArray, uint64_t{1}, kI64, uint64_t{2}, int64_t{-1}, int64_t{5});
  write_gguf(draft.open(), folder / "f");
  CHECK(read_file(folder / "f").substr(24, draft.keys.size()) == draft.keys);
  const Metadata keys = read_gguf(folder / "f").metadata;
  CHECK(keys.integer("i8", -5, 5) == -3);
  CHECK(keys.positive_real("u16") == 65535);
  CHECK(keys.positive_real("f64") == 0.1);
  CHECK(keys.flag("bool"));
  CHECK(keys.find("nested")->elements(9)[0].elements(9)[1].as_integer() == 5);
  check_refused("key f64: its type is f64, where an integer", [&] { keys.integer("f64", 0, 1); });
  check_refused("key i8: it is -3", [&] { keys.integer("i8", 0, 1); });
  check_refused("the key absent is missing", [&] { keys.text("absent"); });
}

TEST_CASE("a file that version 0.1 wrote opens whole") {
  const ModelData model = read_gguf(data_path("written-by-0.1.gguf"));
  CHECK(model.metadata.text("general.architecture") == "qwen3");
  CHECK(verify_tensors(model).matched == 24);
}

TEST_CASE("a file cut anywhere is refused, with its name") {
  const Folder folder;
  write_gguf(sample_model(), folder / "whole");
  const std::string bytes = read_file(folder / "whole");
  for (size_t size = 1; size < bytes.size();
       size += size < 500 || size > bytes.size() - 50 ? 1 : 37) {
    write_file(folder / "cut", bytes.substr(0, size));
    check_refused("cut: ", [&] { read_gguf(folder / "cut"); });
    check_refused("cut short", [&] { read_gguf(folder / "cut"); });
  }
  check_refused(concat("ends at byte ", bytes.size(), ", but the file has ", bytes.size() - 1),
                [&] { read_gguf(folder / "cut"); });
}

TEST_CASE("each wrong field is named") {
  using enum ValueType;
  constexpr uint64_t kHuge = uint64_t{1} << 62;
  Draft deep;
  deep.key("deep", kArray);
  for (int i = 0; i < 20; ++i) deep.keys += std::string("\x09\0\0\0\x01\0\0\0\0\0\0\0", 12);
  const std::vector<std::pair<Draft, std::string>> cases = {
      {Draft{}, "accepted"},
      {Draft{.version = 1}, "version 1"},
      {Draft{.version = 0x03000000}, "big-endian"},
      {Draft{.tensor_count = kHuge}, "number of tensors"},
      {Draft{.key_count = kHuge}, "number of keys"},
      {Draft{.shape = {32, 0}}, "must be positive"},
      {Draft{.shape = {1, 1, 1, 1, 1}}, "rank is 5"},
      {Draft{.shape = {1 << 20, 1 << 30, 1 << 30}}, "too large"},
      {Draft{.shape = {~uint64_t{0}}}, "above the limit"},
      {Draft{.type = 999}, "tensor w: its type id is 999"},
      {Draft{.type = 16}, "IQ2_XXS needs a multiple of 256"},
      {Draft{.type = 139}, "IQ4_K needs a multiple of 256"},
      {Draft{.offset = 32}, "at offset 32"},
      {Draft{}.key("", kU8, uint8_t{0}), "empty name"},
      {Draft{}.key("k", kU8, uint8_t{0}).key("k", kU8, uint8_t{0}), "occurs twice"},
      {Draft{}.key("k", uint32_t{13}), "value type 13"},
      {Draft{}.key("k", kString, kHuge), "key k: the file is cut short or damaged"},
      {Draft{}.key("k", kArray, kU64, kHuge), "does not fit"},
      {deep, "nested"},
      {Draft{}.key("general.alignment", kU32, uint32_t{0}), "general.alignment"},
      {Draft{}.key("general.alignment", kU32, uint32_t{48}), "power of two"},
      {Draft{}.key("split.count", kU16, uint16_t{3}), "split.no is missing"},
      {Draft{}.key("split.count", kU16, uint16_t{65535}), "split.count"},
  };
  for (const auto& each : cases) check_refused(each.second, [&] { each.first.open(); });
}

TEST_CASE("a changed byte is refused or harmless in the header, and always noticed in the data") {
  const Folder folder;
  write_gguf(sample_model(), folder / "whole");
  const std::string bytes = read_file(folder / "whole");
  std::mt19937 engine(1);
  const auto is_noticed = [&](size_t place) {
    std::string changed = bytes;
    changed[place] = static_cast<char>(changed[place] ^ (1 << engine() % 8));
    write_file(folder / "f", changed);
    bool damaged = false;
    return refusal([&] { damaged = !verify_tensors(read_gguf(folder / "f")).problems.empty(); }) !=
               "accepted" ||
           damaged;
  };
  int noticed = 0;
  for (size_t place = 0; place < 400; ++place) noticed += is_noticed(place) ? 1 : 0;
  CHECK(noticed > 200);
  for (int trial = 0; trial < 50; ++trial) CHECK(is_noticed(bytes.size() - 1 - engine() % 1536));
}

TEST_CASE("checksums that another quantizer copied are not mistaken for damage") {
  ModelData model = sample_model();
  model.metadata.set(kChecksumsKey,
                     Value::array(std::vector<std::string>{"F16:0000000000000000:t:Q3_K"}));
  CHECK(verify_tensors(model).unchecked == 3);
}

TEST_CASE("the hash is XXH3") { CHECK(Hasher(Tensor{}).hash() == 0x2D06800538D394C2); }

TEST_CASE("the last row of a tensor of over 4 GiB and 2^31 weights is right") {
  const Folder folder;
  constexpr int64_t kRows = (1 << 19) + 1;
  const std::string header = Draft{.shape = {4096, kRows}, .type = 1}.header();
  {
    std::ofstream file(folder / "sparse", std::ios::binary);
    file << header;
    file.seekp(std::ssize(header) + kRows * 4096 * 2 - 2).write("\x00\x45", 2);
  }
  CHECK(read_gguf(folder / "sparse").tensor("w").decode(kRows - 1, 1).back() == 5);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
