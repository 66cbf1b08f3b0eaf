// Every command, on each model in data/families. `-sc=NAME` picks one.
#include <utility>

#include "models/checkpoint/json_file.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("family-commands");

void check_commands(const std::string& checkpoint) {
  const Folder work;
  const auto file = [&](const char* name) { return (work / name).string(); };
  const std::string text = file("text");
  const std::string passage = read_file(data_path("../../scripts/sample.txt")).substr(0, 1500);
  write_file(text, passage);
  const std::string repeated = file("repeated");  // Calibration asks for 16,000 tokens.
  std::string passages;
  while (passages.size() < 21000) passages += passage;
  write_file(repeated, passages);
  output_of({"convert", checkpoint, file("base")});
  const auto scores = [&](const std::string& model) {
    return output_of({"perplexity", "-m", model, "-f", text, "-c", "64", "--chunks", "2"});
  };
  CHECK(scores(file("base")) == scores(checkpoint));

  output_of({"imatrix", "-m", checkpoint, "-f", text, "-c", "64", "-o", file("imatrix")});
  output_of({"quantize", "--pure", checkpoint, file("plain"), "Q4_0"});
  output_of({"quantize", "--pure", checkpoint, file("fine"), "Q8_0"});
  const Outcome guided =
      run_tileq({"quantize", "--imatrix", file("imatrix"), checkpoint, file("mixed"), "IQ4_K"});
  CHECK_MESSAGE(guided.status == 0, guided.log);
  CHECK_MESSAGE(guided.log.find("has no entry") == std::string::npos, guided.log);
  output_of({"quantize", "--pure", "--calibration", repeated, "-c", "64", checkpoint,
             file("fitted"), "Q4_0"});
  const int64_t size = static_cast<int64_t>(fs::file_size(file("plain"))) * 6 / 5;
  output_of({"quantize", "--calibration", repeated, "-c", "64", "--target-size",
             std::to_string(size), "--effort", "0", checkpoint, file("budgeted"), "Q4_K_M"});
  CHECK(std::cmp_less_equal(fs::file_size(file("budgeted")), size));

  const Json records = Json::parse(
      output_of({"compare", "-f", text, "-c", "64", "-o", "json", file("base"), file("plain"),
                 file("mixed"), file("fitted"), file("budgeted"), file("fine")}));
  const auto divergence = [&](size_t index) { return records.at(index)["kld"].get<double>(); };
  // Rounding alone would give a 256th. A fault would show alike at both widths.
  CHECK(divergence(5) < divergence(1) / 10);
  for (const size_t better : {2, 3, 4}) CHECK(divergence(better) < divergence(1));

  CHECK(!output_of({"generate", "-m", file("mixed"), "-p", "The river", "-n", "8"}).empty());
  CHECK(Json::parse(output_of({"bench", "-m", file("mixed"), "-p", "8", "-n", "2", "-d", "0,5",
                               "-npl", "1,2", "-r", "2", "-o", "json"}))
            .size() >= 4);
}

TEST_CASE("every command works on each family, and each way of guiding a quant helps") {
  for (const fs::path& path : family_folders()) {
    SUBCASE(path.filename().c_str()) { check_commands(path); }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
