// The commands under mpirun. Only a build with MPI runs this suite.
#include "ggml/gguf.h"
#include "pipeline/calibrate/imatrix.h"
#include "tests/cli/command.h"
#include "tests/pipeline/calibrating.h"

namespace tileq::test {
namespace {

const char* mpiexec() { return std::getenv("TILEQ_TEST_MPIEXEC"); }

TEST_SUITE_BEGIN("mpi" * doctest::skip(mpiexec() == nullptr));

// The variables are Open MPI's, for a container with few cores.
std::string ranks(int count) {
  return concat(
      "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 "
      "OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe "
      "OMP_NUM_THREADS=1 timeout 120 ",
      mpiexec(), " -n ", count);
}

std::string shared_output(const Words& words, int count = 3) {
  const Outcome outcome = run_tileq(words, ranks(count));
  REQUIRE_MESSAGE(outcome.status == 0, outcome.log);
  return outcome.out;
}

struct MixtureSpace : Workspace {
  explicit MixtureSpace(int64_t layers = 4) {
    write_gguf(deep_mixture(layers), model);
    std::mt19937 engine(1);
    std::string letters(17000, ' ');
    for (char& letter : letters) letter = static_cast<char>('A' + engine() % 40);
    write_file(text, letters);
  }
};

const Words kLeast = {"--max-memory", "least"};

TEST_CASE("a quantized file has the same bytes for any number of ranks") {
  const Workspace dense;
  const MixtureSpace work;
  const std::string imatrix = dense / "imatrix";
  output_of({"imatrix", "-m", dense.model, "-f", dense.text, "-c", "64", "-o", imatrix});
  const Words calibrated = {work.model, work.out, "Q4_0", "--calibration", work.text, "-c", "128"};
  for (const Words& words :
       {Words{dense.model, work.out, "IQ4_K_R4"},
        Words{dense.model, work.out, "Q3_K_M", "--imatrix", imatrix}, calibrated,
        calibrated + kLeast, Words{work.model, work.out, "Q4_0", "--target-bpw", "6"}}) {
    CAPTURE(words.back());
    const std::string table = output_of(Words{"quantize"} + words);
    const std::string expected = read_file(work.out);
    const auto listing = work.listing();
    fs::remove(work.out);
    CHECK(shared_output(Words{"quantize"} + words) == table);
    CHECK((read_file(work.out) == expected));
    CHECK(work.listing() == listing);
  }
}

TEST_CASE("ranks give the same scores, and the same imatrix but for rounding") {
  const MixtureSpace work;
  const std::string quant = work / "quant";
  output_of({"quantize", work.model, quant, "Q4_0"});
  // With two chunks, one rank has none.
  for (const Words& more : {Words{"--chunks", "5"}, Words{"--chunks", "2"} + kLeast}) {
    const Words text = Words{"-f", work.text, "-c", "64"} + more;
    const Words saving =
        Words{"perplexity", "-m", work.model, "--kl-divergence-base", work.out} + text;
    const std::string printed = output_of(saving);
    const std::string logits = read_file(work.out);
    fs::remove(work.out);
    CHECK(shared_output(saving) == printed);
    CHECK((read_file(work.out) == logits));
    fs::remove(work.out);

    const Words comparing = Words{"compare", work.model, quant, "-o", "json"} + text;
    CHECK(shared_output(comparing) == output_of(comparing));

    const Words collecting =
        Words{"imatrix", "-m", work.model, "--process-output", "-o", work.out} + text;
    const std::string perplexities = output_of(collecting);
    const Imatrix expected = read_imatrix(work.out);
    fs::remove(work.out);
    CHECK(shared_output(collecting) == perplexities);
    const Imatrix shared = read_imatrix(work.out);
    CHECK(shared.chunks == expected.chunks);
    for (const auto& [name, entry] : expected.entries)
      CHECK(relative_difference(shared.entries.at(name).means(), entry.means()) < 1e-6);
    fs::remove(work.out);
  }
}

TEST_CASE("a rank that is killed ends the job, and other ranks go on from there") {
  const MixtureSpace work(16);
  const Words words = {"quantize",      work.model, work.out, "Q4_0",
                       "--calibration", work.text,  "-c",     "128"};
  output_of(words);
  const std::string expected = read_file(work.out);
  fs::remove(work.out);
  const auto listing = work.listing();

  // The last rank is killed once rows from beyond the third layer are in the work folder.
  write_file(work / "rank", R"(
    "$@" & rank=$!
    [ "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" = 2 ] || { wait $rank; exit; }
    until ls "$4.tileq-work" 2>/dev/null | grep -Eq '\.[2-9][0-9][0-9]\.[0-9]+\.0\.tileq'; do
      kill -0 $rank || exit
      sleep 0.01
    done
    kill -KILL $rank; wait $rank)");
  const Outcome killed = run_tileq(words, concat(ranks(3), " sh '", (work / "rank").string(), "'"));
  fs::remove(work / "rank");
  CHECK(killed.status != 0);
  CHECK(killed.status != 124);
  CHECK_FALSE(fs::exists(work.out));

  const Outcome resumed = run_tileq(words + Words{"--resume"}, ranks(2));
  CHECK(number_after(resumed.log, "reused the calibration of ") >= 1);
  CHECK((read_file(work.out) == expected));
  CHECK(work.listing().size() == listing.size() + 1);
}

// A prefix that adds `words` to the command line of rank 1.
std::string with_odd_rank(const Folder& folder, const std::string& words) {
  write_file(folder / "rank",
             concat(R"([ "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" = 1 ] && exec "$@" )", words,
                    R"(; exec "$@")"));
  return concat(ranks(2), " sh '", (folder / "rank").string(), "'");
}

TEST_CASE("ranks may differ in their threads, but not in their text") {
  const MixtureSpace work;
  const Words words = {"quantize",      work.model, work.out, "Q4_0",
                       "--calibration", work.text,  "-c",     "128"};
  output_of(words);
  const std::string expected = read_file(work.out);
  CHECK(run_tileq(words, with_odd_rank(work, "-t 5")).status == 0);
  CHECK((read_file(work.out) == expected));
  check_contains(run_tileq(words, with_odd_rank(work, "--chunks 126")).log, "ranks 0 and 1 differ");
  check_contains(run_tileq({"perplexity", "-m", work.model, "-f", work.text},
                           with_odd_rank(work, "--chunks 3"))
                     .log,
                 "ranks 0 and 1 differ");
}

TEST_CASE("an error is told once, and ends all ranks") {
  const Workspace work;
  const Outcome missing =
      run_tileq({"perplexity", "-m", work / "absent", "-f", work.text}, ranks(3));
  CHECK(missing.status == 1);
  check_contains(missing.log, "absent");
  CHECK(missing.log.find("tileq: ") == missing.log.rfind("tileq: "));
  check_refusal(work, {"inspect", work.model}, "runs as one process", 2, ranks(2));
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
