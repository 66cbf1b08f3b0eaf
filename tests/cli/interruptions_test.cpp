// Signals, kills and streams.
#include <nlohmann/json.hpp>

#include "models/text/text.h"
#include "pipeline/calibrate/imatrix.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("interruptions");

// A shell prefix. It runs `action` on the process $p once `mark` is in the process's output.
std::string once_printed(const std::string& mark, const std::string& action) {
  return concat(
      R"(bash -c 'f=$(mktemp); env --default-signal "$0" "$@" >$f & p=$!; until grep -qF ")", mark,
      R"(" $f || ! kill -0 $p; do sleep 0.01; done; )", action, R"(; rm $f; wait $p')");
}

struct LongText : Workspace {
  LongText() { write_file(text, replace_all(std::string(3000, 'x'), "x", read_file(text))); }
};

TEST_CASE("a stopped imatrix spares the older one, and can be continued") {
  for (const std::string signal : {"INT", "KILL"}) {
    const LongText work;
    const auto command = [&](const std::vector<std::string>& more) {
      std::vector<std::string> words = {"imatrix", "-m", work.model, "-f",     work.text, "-c",
                                        "64",      "-o", work.out,   "-ofreq", "2"};
      words.insert(words.end(), more.begin(), more.end());
      return words;
    };
    output_of(command({"--chunks", "1"}));
    const std::string older = read_file(work.out);
    const auto listing = work.listing();
    const Outcome stopped = run_tileq(command({}), once_printed("[3]", "kill -" + signal + " $p"));
    CHECK(stopped.status == (signal == "INT" ? 130 : 137));
    CHECK((read_file(work.out) == older));

    const std::string partial = work.out + ".tileq-partial";
    const int64_t done = read_imatrix(partial).chunks;
    CHECK(done >= (signal == "INT" ? 3 : 2));
    if (signal == "INT") check_contains(stopped.log, concat("goes on from the ", done, " chunks"));
    check_contains(run_tileq(command({"--resume", "-c", "32"})).log,
                   "another model, text or options");
    const Folder other;
    const std::vector<std::string> rest = {"--in-file", work.out, "--chunks", concat(done + 2),
                                           "--resume"};
    output_of(
        command({"--in-file", work.out, "--chunks", concat(done + 2), "-o", other / "whole"}));
    CHECK(number_after(run_tileq(command(rest)).log, "reused ") == done);
    const Imatrix resumed = read_imatrix(work.out);
    CHECK(resumed.chunks == done + 3);
    for (const auto& [name, entry] : read_imatrix(other / "whole").entries)
      CHECK(relative_difference(resumed.entries.at(name).means(), entry.means()) < 1e-6);
    CHECK(work.listing() == listing);
  }
}

TEST_CASE("an unfinished base file goes with a signal, or with the next run after a kill") {
  const LongText work;
  const auto listing = work.listing();
  std::vector<std::string> command = {
      "perplexity",           "-m",    work.model, "-f", work.text, "-c", "64", "--chunks", "2000",
      "--kl-divergence-base", work.out};
  for (const std::string signal : {"INT", "TERM", "HUP", "USR1"}) {
    CHECK(run_tileq(command, once_printed("[1]", "kill -" + signal + " $p")).status > 128);
    CHECK(work.listing() == listing);
  }
  CHECK(run_tileq(command, once_printed("[1]", "kill -KILL $p")).status == 137);
  command.insert(command.end(), {"--chunks", "2"});
  output_of(command);
  CHECK(work.listing().size() == listing.size() + 1);
}

TEST_CASE("a model that is cut or overwritten while it runs gives an error") {
  for (const char* action :
       {"truncate -s 9000 \"$3\"", "printf x | dd of=\"$3\" bs=1 seek=900000 conv=notrunc"}) {
    const LongText work;
    const Outcome outcome =
        run_tileq({"perplexity", "-m", work.model, "-f", work.text, "-c", "64", "--no-repack"},
                  once_printed("[1]", action));
    CHECK(outcome.status == 1);
    check_contains(outcome.log, "model.gguf changed while it was being read");
  }
}

// Without MPI, or with one that the launcher does not belong to.
TEST_CASE("a process that cannot reach the other ranks does not do the whole job") {
  const Workspace work;
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    check_refusal(work, {"quantize", work.model, work.out, "Q4_0"}, "4 ranks", 1,
                  concat(variable, "=4"));
  }
  CHECK(run_tileq({"verify", work.model}, "OMPI_COMM_WORLD_SIZE=1 SLURM_STEP_NUM_TASKS=4").status ==
        0);
}

TEST_CASE("a closed standard stream does not become an output file") {
  const Workspace work;
  const auto write_base = [&](const std::string& name, const std::string& streams) {
    run_tileq({"perplexity", "-m", work.model, "-f", work.text, "-c", "64", "--kl-divergence-base",
               work / name},
              R"(sh -c '"$0" "$@" )" + streams + "'");
    return read_file(work / name);
  };
  const std::string whole = write_base("whole", "");
  for (const char* streams : {">&-", "2>&-", "<&- >&- 2>&-"})
    CHECK((write_base("out", streams) == whole));
}

TEST_CASE("results that are sent to a stream are added to it") {
  const Workspace work;
  const std::string appended =
      concat("log='", work.out, R"(' sh -c '"$0" "$@" >>"$log" 3>>"$log"')");
  for (const char* stream : {"/dev/stdout", "/dev/fd/3"}) {
    write_file(work.out, "an earlier line\n");
    run_tileq({"compare", work.model, work.model, "-f", work.text, "-c", "64", "--json", stream},
              appended);
    const std::string log = read_file(work.out);
    CHECK(log.starts_with("an earlier line\n| Model"));
    CHECK(nlohmann::json::parse(log.substr(log.find("\n["))).size() == 2);
    check_refusal(work, {"dump", work.model, "output.weight", stream}, "holds other output", 1,
                  appended);
    CHECK(read_file(work.out) == log);
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
