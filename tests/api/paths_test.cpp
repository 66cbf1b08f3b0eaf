// Names outside ASCII, and long ones. They are made from UTF-16 here, so that a wrong conversion in
// the library cannot agree with itself.
#include <tileq.h>

#include <set>

#include "base/output_file.h"
#include "ggml/gguf.h"
#include "tests/api/status.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("api");

using OpenFile = std::unique_ptr<tileq_file, void (*)(tileq_file*)>;

// No code page has them all, and the last letter takes two units of UTF-16.
const std::u16string kForeignStem = u"naïve 模型 модель 🦙";

std::string utf8_of(const fs::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

std::set<std::u16string> names_in(const fs::path& folder) {
  std::set<std::u16string> names;
  for (const auto& entry : fs::directory_iterator(folder))
    names.insert(entry.path().filename().u16string());
  return names;
}

// A file of one tensor, all of whose weights are `value`.
tileq_status write_filled(const std::string& path, float value) {
  const std::vector<float> weights(2048, value);
  const tileq_tensor tensor{"w", 0, 1, {2048, 1, 1, 1}, weights.data(), 8192, nullptr};
  tileq_file* file = nullptr;
  require_ok(tileq_file_create(&file));
  const OpenFile owned(file, tileq_file_free);
  require_ok(tileq_file_add_tensor(file, &tensor));
  return tileq_file_write(file, path.c_str());
}

OpenFile opened_at(const std::string& path) {
  tileq_file* file = nullptr;
  require_ok(tileq_file_open(path.c_str(), &file));
  require_ok(tileq_file_verify(file));
  return {file, tileq_file_free};
}

float first_weight(const OpenFile& file, const char* name = "w") {
  tileq_tensor tensor{};
  require_ok(tileq_file_tensor(file.get(), name, &tensor));
  return *static_cast<const float*>(tensor.data);
}

TEST_CASE("a path outside ASCII is written, opened, and replaced while it is open") {
  const Folder folder;
  const fs::path within = folder / "" / u"フォルダ";
  fs::create_directory(within);
  const std::string path = utf8_of(within / (kForeignStem + u".gguf"));
  require_ok(write_filled(path, 1));
  {
    const OpenFile old = opened_at(path);
    require_ok(write_filled(path, 2));
    CHECK(first_weight(opened_at(path)) == 2);
    CHECK(first_weight(old) == 1);
    require_ok(tileq_file_write(old.get(), path.c_str()));
  }
  CHECK(first_weight(opened_at(path)) == 1);
  CHECK((names_in(within) == std::set{kForeignStem + u".gguf"}));
}

TEST_CASE("shards are named, and found again, under a name outside ASCII") {
  const Folder folder;
  ModelData model;
  model.add(tensor_in_memory("a", {8}, std::vector<float>(8, 1)));
  model.add(tensor_in_memory("b", {8}, std::vector<float>(8, 2)));
  const Shards shards = {1, 1};
  const fs::path output = folder / "" / (kForeignStem + u".gguf");
  const std::vector<fs::path> paths = shard_paths(output, shards);
  GgufWriter writer(model, shards);
  {
    OutputFile first(paths[0], output, 0);
    OutputFile second(paths[1], output, 1);
    CHECK((names_in(folder / "") ==
           std::set{kForeignStem + u".gguf.tileq-draft", kForeignStem + u".gguf.tileq-draft-2"}));
    const std::array files = {&first, &second};
    for (size_t i = 0; i < 2; ++i) writer.write_tensor(*files[i], i, model.tensors()[i], 1, {});
    for (size_t i = 0; i < 2; ++i) {
      writer.write_header(*files[i], i);
      files[i]->commit();
    }
  }
  const std::u16string last = kForeignStem + u"-00002-of-00002.gguf";
  CHECK((names_in(folder / "") == std::set{kForeignStem + u"-00001-of-00002.gguf", last}));
  {
    const OpenFile file = opened_at(utf8_of(folder / "" / last));
    CHECK(first_weight(file, "a") == 1);
    CHECK(first_weight(file, "b") == 2);
  }
  fs::remove(folder / "" / last);
  tileq_file* file = nullptr;
  check_status(tileq_file_open(utf8_of(paths[0]).c_str(), &file),
               "naïve 模型 модель 🦙-00002-of-00002.gguf: No such file");
}

TEST_CASE("a refusal gives a name outside ASCII in UTF-8") {
  const Folder folder;
  const fs::path path = folder / "" / kForeignStem;
  check_status(write_filled(utf8_of(path / "f"), 1), "naïve 模型 модель 🦙");
  write_file(path, "not a model, and long enough to have a header");
  tileq_file* file = nullptr;
  check_status(tileq_file_open(utf8_of(path).c_str(), &file), "naïve 模型 модель 🦙: ");
  check_refused("🦙 is the same file as", [&] { check_writable(path, std::array{path}); });
}

TEST_CASE("a name of 255 bytes is written, though its draft's is cut within a letter") {
  const Folder folder;
  const std::u16string name(85, u'模');
  const std::string path = utf8_of(folder / "" / name);
  require_ok(write_filled(path, 3));
  CHECK(first_weight(opened_at(path)) == 3);
  CHECK((names_in(folder / "") == std::set{name}));
}

TEST_CASE("a path of over 260 characters is written, replaced and opened") {
  const Folder folder;
  const std::string path = utf8_of(folder / std::string(250, 'n'));
  REQUIRE(path.size() > 260);
  for (const float value : {4.0F, 5.0F}) {
    require_ok(write_filled(path, value));
    CHECK(first_weight(opened_at(path)) == value);
  }
}

TEST_CASE("a path that is not UTF-8 is refused only where names are Unicode") {
  const Folder folder;
  const std::string path = utf8_of(folder / "") + "caf\xE9";
#ifdef __linux__
  require_ok(write_filled(path, 6));
  CHECK(first_weight(opened_at(path)) == 6);
#else
  CHECK(write_filled(path, 6) == TILEQ_REFUSED);
  CHECK(folder.listing().empty());
#endif
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
