#include "quants/grouped.h"

#include <random>

#include "ggml/checksums.h"
#include "ggml/gguf.h"
#include "tests/support.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("formats");

TEST_CASE("grouped bytes and ids are as the manual gives them") {
  // Groups of 4 and 2, with scales of 0.5 and -2, and zero points of 3 and 7.
  const Tensor gptq =
      tensor_in_memory("gptq", format_named("GPTQ3_G4_Z"), {6, 1},
                       {0x00, 0x38, 3, 0b01'111'000, 0b0000'100'1, 0x00, 0xC0, 7, 0b00'110'001});
  CHECK(gptq.decode(0, 1) == std::vector<float>{-1.5, 2, 1, 0.5, 12, 2});
  CHECK(gptq.format->gguf_id == 0x49000003);
  const Tensor nf4 =
      tensor_in_memory("nf4", format_named("NF4_G64"), {3, 1}, {0, 0, 0x40, 0x40, 0x70, 0x0F});
  CHECK(nf4.decode(0, 1) == std::vector<float>{-3, 0, 3});
  CHECK(nf4.format->gguf_id == 0x6400003F);
  CHECK(format_named("GPTQ8_ROW_BF16").gguf_id == 0x53FFFFFF);
}

TEST_CASE("every grouped id has one name, which finds it again") {
  std::mt19937 engine(1);
  int found = 0;
  for (int i = 0; i < 2000; ++i) {
    const auto id = static_cast<uint32_t>(engine());
    const Format* format = find_grouped_format(id);
    if (format == nullptr) continue;
    ++found;
    REQUIRE(format->gguf_id == id);
    REQUIRE(find_format(format->name) == format);
  }
  CHECK(found > 100);
  CHECK(find_format("gptq4") == find_format("GPTQ4_G128"));
  for (const char* name :
       {"GPTQ5", "GPTQ4_", "GPTQ4_G0", "GPTQ4_G-1", "GPTQ4_G32_F16", "NF4_G64_Z"}) {
    CHECK(find_format(name) == nullptr);
  }
}

TEST_CASE("fields of any width and count come back, and no byte beyond them is touched") {
  std::mt19937 engine(2);
  for (const int bits : {2, 3, 4, 8}) {
    for (size_t count = 1; count < 40; ++count) {
      std::vector<uint8_t> fields(count);
      std::vector<uint8_t> expected((count * bits + 7) / 8);
      for (size_t bit = 0; bit < count * bits; ++bit) {
        const auto value = static_cast<uint8_t>(engine() % 2);
        fields[bit / bits] |= value << (bit % bits);
        expected[bit / 8] |= value << (bit % 8);
      }
      expected.push_back(99);
      std::vector<uint8_t> bytes(expected.size(), 99);
      pack_fields(fields, bits, bytes.data());
      REQUIRE(bytes == expected);
      std::vector<uint8_t> back(count);
      unpack_fields(bytes.data(), bits, back);
      REQUIRE(back == fields);
    }
  }
}

TEST_CASE("a column order is saved with its tensor, and damage to it is found") {
  ModelData model;
  model.add(with_act_order(random_bits(format_named("GPTQ4_G32_Z"), 70, 3, 1)));
  const Folder folder;
  write_gguf(model, folder / "file");
  CHECK(read_gguf(folder / "file").tensor("matrix").decode(0, 3) ==
        model.tensor("matrix").decode(0, 3));

  const std::string whole = read_file(folder / "file");
  const size_t first = whole.find("columns.matrix") + std::string("columns.matrix").size() + 16;
  std::string bytes = whole;
  std::swap(bytes[first], bytes[first + 4]);
  write_file(folder / "swapped", bytes);
  check_contains(verify_tensors(read_gguf(folder / "swapped")).problems.at(0), "checksum");
  bytes[first] = bytes[first + 4];
  write_file(folder / "repeated", bytes);
  check_refused("does not name each of its 70 columns once",
                [&] { read_gguf(folder / "repeated"); });
  edit_file(folder / "file", "columns.matrix", "columns.matrox");
  check_refused("for a tensor that the file lacks", [&] { read_gguf(folder / "file"); });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
