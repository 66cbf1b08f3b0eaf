#include <nlohmann/json.hpp>

#include "models/text/text.h"
#include "tests/support.h"
#include "tools/report/table.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("text");

TEST_CASE("a byte order mark makes no difference, and other encodings are named") {
  const Folder folder;
  const auto read = [&](std::string_view bytes) {
    write_file(folder / "text", bytes);
    return read_text(folder / "text");
  };
  CHECK(read("\xEF\xBB\xBFone\r\ntwo\r\n") == "one\r\ntwo\r\n");
  CHECK(read("").empty());
  check_refused("UTF-16", [&] { read("\xFF\xFEh"); });
  check_refused("UTF-16", [&] { read(replace_all(std::string(40, 'a'), "a", {"a\0", 2})); });
  check_refused("zeros from byte 3", [&] { read("one" + std::string(4096, '\0')); });
  check_refused("at byte 7, on line 2", [&] { read("one\ncaf\xE9 "); });
}

TEST_CASE("an absurd run of combining marks is refused") {
  check_refused("combining marks",
                [] { to_nfc(replace_all(std::string(300, 'x'), "x", "\u0301")); });
}

TEST_CASE("escapes are expanded, and what only looks like one is left") {
  CHECK(expand_escapes(R"(a\nb\t\"\\n\x41)") == "a\nb\t\"\\nA");
  CHECK(expand_escapes(R"(\q \xZ1 \x4 \)") == R"(\q \xZ1 \x4 \)");
}

TEST_CASE("text cannot steer a terminal") {
  CHECK(printable("é\x1b[2J\xC2\x9B\xFF\n") == R"(é\x1b[2J\u009b\xff\n)");
  CHECK(printable("a\n\rb", "\n") == "a\n\\x0db");
  CHECK(whole_characters("a\xE4\xBD") == 1);
  CHECK(whole_characters("a\xE4\xBD\xA0") == 4);
}

TEST_CASE("a cell stays one cell of text") {
  Table table({"name", "n:"});
  table.add({"é|<b>\n", "1"});
  CHECK(table.markdown() == "| name      |   n |\n| --------- | --: |\n| é\\|\\<b>\\n |   1 |\n");
  const nlohmann::ordered_json record = {{"name", "=1,\"x\"\n"}, {"n", -2}, {"samples", {1, 2}}};
  CHECK(to_csv(nlohmann::ordered_json::array({record})) == "name,n\n\"'=1,\"\"x\"\"\\n\",-2\n");
  CHECK(to_json("\x1b\xFF") == "\"\\u001b\\ufffd\"\n");
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
