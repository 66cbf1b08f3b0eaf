#include <random>

#include "ggml/gguf.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("shards");

// Tensors of random lengths, under keys that only pass through.
ModelData many_tensors(int count, int alignment, uint32_t seed) {
  std::mt19937 engine(seed);
  ModelData model;
  model.metadata.set("general.alignment", Value::u32(alignment));
  model.metadata.set("notes", Value::text(std::string(engine() % 900, 'x')));
  for (int i = 0; i < count; ++i) {
    const auto size = static_cast<int64_t>(1 + engine() % 300);
    model.add(tensor_in_memory(concat("t", i), {size}, gaussian(size, i)));
  }
  return model;
}

TEST_CASE("shards are filled to their limits, and no further") {
  for (uint32_t seed = 0; seed < 60; ++seed) {
    const ModelData model = many_tensors(25, 1 << seed % 8, seed);
    const int64_t most_bytes = 900 + 70 * int64_t{seed};
    const size_t most_tensors = 1 + seed % 9;
    const Shards shards = fill_shards(model, most_bytes, static_cast<int64_t>(most_tensors));
    const GgufWriter layout(model, shards);
    CHECK(layout.files().back().first + shards.back() == 25);
    for (size_t i = 0; i < shards.size(); ++i) {
      CHECK(shards[i] <= most_tensors);
      CHECK((layout.files()[i].bytes <= most_bytes || shards[i] == (i == 0 ? 0 : 1)));
      if (i + 1 == shards.size() || shards[i] == most_tensors) continue;
      Shards fuller = shards;
      ++fuller[i];
      --fuller[i + 1];
      CHECK(GgufWriter(model, fuller).files()[i].bytes > most_bytes);
    }
  }
}

TEST_CASE("a thousand shards are written and read with few descriptors, and merge as they were") {
  const Folder folder;
  write_gguf(many_tensors(1148, 64, 1), folder / "whole");
  const std::string few = "ulimit -n 32;";
  const Outcome split = run_tileq(
      {"quantize", "--split-max-tensors", "1", folder / "whole", folder / "m.gguf", "COPY"}, few);
  REQUIRE_MESSAGE(split.status == 0, split.log);
  CHECK(folder.listing().size() == 1149);
  run_tileq({"quantize", folder / "m-00700-of-01148.gguf", folder / "one", "COPY",
             "--split-max-size", "1G"},
            few);
  output_of({"quantize", folder / "one-00001-of-00001.gguf", folder / "merged", "COPY"});
  CHECK((read_file(folder / "merged") == read_file(folder / "whole")));
}

TEST_CASE("a split model runs, and --keep-split gives each shard its own tensors") {
  const Workspace work;
  const std::vector<std::string> split = {"quantize", "--split-max-size", "300K",
                                          work.model, work / "m.gguf",    "COPY"};
  const Outcome outcome = run_tileq(split);
  check_contains(outcome.log, "above --split-max-size");
  const auto more = static_cast<size_t>(number_after(outcome.log, ".gguf and "));
  const fs::path first = shard_path(work / "m", 0, more + 1);
  const ModelData model = read_gguf(first);
  double bytes = 0;
  for (const fs::path& file : model.files) bytes += static_cast<double>(fs::file_size(file));
  std::vector<std::string> dry = split;
  dry.emplace_back("--dry-run");
  CHECK(number_after(output_of(dry), "File size: ") == bytes);
  check_contains(output_of({"verify", first}), "21 match");
  CHECK(output_of({"perplexity", "-m", first, "-f", work.text, "-c", "64"}) ==
        output_of({"perplexity", "-m", work.model, "-f", work.text, "-c", "64"}));

  output_of({"quantize", "--keep-split", first, work / "q.gguf", "IQ4_K"});
  const fs::path quant = shard_path(work / "q", 0, more + 1);
  CHECK(read_gguf(quant).shards == model.shards);
  output_of({"quantize", quant, work / "merged", "COPY"});
  output_of({"quantize", work.model, work.out, "IQ4_K"});
  CHECK((read_file(work / "merged") == read_file(work.out)));
  check_contains(run_tileq({"quantize", "--keep-split", first, work / "m.gguf", "Q4_0"}).log,
                 "same file as the input");
  check_contains(run_tileq({"quantize", "--dry-run", first, quant, "Q4_0"}).log,
                 "named as a shard, but will hold the whole model");
}

TEST_CASE("a budget covers all the shards") {
  const Workspace work;
  output_of({"quantize", "--target-size", "900kB", "--split-max-tensors", "3", work.model,
             work / "m", "IQ4_K"});
  uintmax_t bytes = 0;
  for (const fs::path& file : read_gguf(work / "m-00001-of-00007.gguf").files) {
    bytes += fs::file_size(file);
  }
  CHECK(bytes <= 900000);
  CHECK(bytes >= 891000);
}

TEST_CASE("a shard that is missing, cut, renamed or of another set is named") {
  const Workspace work;
  output_of({"quantize", "--split-max-tensors", "7", work.model, work / "a", "COPY"});
  output_of({"quantize", "--split-max-tensors", "8", work.model, work / "b", "COPY"});
  const auto shard = [&](const char* set, int index) { return shard_path(work / set, index, 3); };
  const auto open = [&] { read_gguf(shard("a", 0)); };
  const std::string last = read_file(shard("a", 2));

  write_file(shard("a", 2), last.substr(0, last.size() - 1));
  check_refused("a-00003-of-00003.gguf: the file is cut short", open);
  write_file(shard("a", 2), read_file(shard("a", 1)));
  check_refused("a-00003-of-00003.gguf: its keys say that it is shard 2 of 3", open);
  write_file(shard("a", 2), read_file(shard("b", 2)));
  check_refused("the shards hold 19 of the model's 21 tensors", open);
  write_file(shard("a", 2), last);
  write_file(shard("a", 1), read_file(shard("b", 1)));
  check_refused("occurs twice", [&] {
    write_file(shard("a", 0), read_file(shard("b", 0)));
    edit_file(shard("a", 0), std::string("tensors.count\5\0\0\0\x15", 18),
              std::string("tensors.count\5\0\0\0\x17", 18));
    open();
  });
  fs::remove(shard("a", 1));
  check_refused("shard 2 of 3: cannot read", open);
  fs::rename(shard("b", 0), work / "c.gguf");
  check_refused("a name like c-00001-of-00003.gguf", [&] { read_gguf(work / "c.gguf"); });
}

TEST_CASE("a refusal at the last shard leaves the earlier set as it was") {
  const Workspace work;
  output_of({"quantize", "--split-max-tensors", "7", work.model, work.out, "Q4_0"});
  const auto listing = work.listing();
  const std::string first = read_file(shard_path(work.out, 0, 3));
  edit_file(work.model, "tileq.checksums", "other.checksums");
  const std::string bytes = read_file(work.model);
  write_file(work.model, bytes.substr(0, bytes.size() - 4) + "\xFF\xFF\xFF\x7F");
  check_contains(
      run_tileq({"quantize", "--split-max-tensors", "7", work.model, work.out, "Q8_0"}).log, "NaN");
  // The last shard alone is large.
  const Outcome outcome = run_tileq({"quantize", "--split-max-tensors", "7", "--custom-q",
                                     "blk.1.ffn=f32", work.model, work.out, "Q2_K"},
                                    "ulimit -f 1500;");
  check_contains(outcome.log, "out-00003-of-00003.gguf: File too large");
  CHECK(work.listing() == listing);
  CHECK((read_file(shard_path(work.out, 0, 3)) == first));
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
