#include <omp.h>

#include <atomic>
#include <cstring>
#include <fstream>

#include "base/arithmetic.h"
#include "base/mapped_file.h"
#include "base/output_file.h"
#include "base/parallel.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("base");

TEST_CASE("an output file appears only when committed, and spares the old one until then") {
  const Folder folder;
  write_file(folder / "out", "old");
  {
    OutputFile abandoned(folder / "out", 3, {});
    abandoned.write(0, "new", 3);
  }
  CHECK(read_file(folder / "out") == "old");
  CHECK(folder.listing().size() == 1);

  OutputFile file(folder / "out", 4, {});
  file.write(1, "new", 3);
  CHECK(read_file(folder / "out") == "old");
  file.commit();
  CHECK(read_file(folder / "out") == std::string("\0new", 4));
}

#ifndef _WIN32  // Neither MinGW's library nor Wine makes symbolic links.
TEST_CASE("an output is written through a link") {
  const Folder folder;
  write_file(folder / "out", "old");
  fs::create_symlink(folder / "out", folder / "link");
  OutputFile file(folder / "link", 4, {});
  file.write(1, "new", 3);
  file.commit();
  CHECK(read_file(folder / "out") == std::string("\0new", 4));
  CHECK(fs::is_symlink(folder / "link"));
}
#endif

TEST_CASE("an output that is protected is replaced, and stays protected") {
  const Folder folder;
  write_file(folder / "out", "old");
  fs::permissions(folder / "out", fs::perms::owner_read);
  write_whole_file(folder / "out", "new", {});
  CHECK(read_file(folder / "out") == "new");
  CHECK((fs::status(folder / "out").permissions() & fs::perms::owner_write) == fs::perms::none);
  CHECK(folder.listing().size() == 1);
}

TEST_CASE("a partial file can be read while it is written, and bars a second writer") {
  const Folder folder;
  OutputFile file(folder / "out", 5, {});
  file.write(0, "abcde", 5);
  file.keep();
  CHECK(read_file(beside(folder / "out", kPartialEnding)) == "abcde");
  check_refused("another process", [&] { write_whole_file(folder / "out", "b", {}); });
  file.rest();
  flush_disk_of(folder / "");
  file.cut(3);
  std::string bytes(2, ' ');
  file.read(1, bytes.data(), 2);
  CHECK(bytes == "bc");
  check_refused("cannot write", [&] { file.read(2, bytes.data(), 2); });
  file.commit();
  CHECK(folder.listing() == std::vector<std::string>{"out"});
}

TEST_CASE("a device is written to, and not replaced") {
#ifdef _WIN32
  const fs::path device = "NUL";
#else
  const fs::path device = "/dev/null";
#endif
  CHECK(refusal([&] { write_whole_file(device, "bytes", {}); }) == "accepted");
  check_refused("not a regular file", [&] { const OutputFile file(device, 1, {}); });
}

TEST_CASE("memory comes zeroed, counts once it is touched, and is refused with a reason") {
  constexpr int64_t kBytes = 64 << 20;
  CHECK(available_memory() > kBytes);
  CHECK(memory_limit() > kBytes);
  const int64_t before = resident_memory();
  const Buffer buffer(kBytes);
  CHECK(buffer.data()[kBytes - 1] == 0);
  std::memset(buffer.data(), 1, kBytes);
  CHECK(resident_memory() > before + kBytes / 2);
  check_refused("cannot allocate", [] { const Buffer huge(int64_t{1} << 60); });
}

TEST_CASE("the draft of a killed run is removed by the next, but that of a live one is not") {
  const Folder folder;
  write_file(beside(folder / "out", kDraftEnding), "left behind");
  OutputFile file(folder / "out", 1, {});
  check_refused("another process", [&] { write_whole_file(folder / "out", "b", {}); });
  file.write(0, "a", 1);
  file.commit();
  CHECK(read_file(folder / "out") == "a");
  CHECK(folder.listing().size() == 1);
}

TEST_CASE("a run whose draft was removed does not publish another's") {
  const Folder folder;
  OutputFile second = [&] {
    OutputFile first(folder / "out", 1, {});
    // Windows may keep a removed file's name taken for as long as the file is open.
    fs::rename(beside(folder / "out", kDraftEnding), folder / "gone");
    fs::remove(folder / "gone");
    write_file(beside(folder / "out", kDraftEnding), "another run's");
    check_refused("removed meanwhile", [&] { first.commit(); });
    CHECK(read_file(beside(folder / "out", kDraftEnding)) == "another run's");
    return OutputFile(folder / "out", 1, {});
  }();
  CHECK_FALSE(fs::exists(second.path()));
}

TEST_CASE("a mapped file may be replaced, linked or protected, but not written to") {
  const Folder folder;
  write_file(folder / "file", "old");
  const MappedFile replaced(folder / "file");
  write_whole_file(folder / "file", "new", {});
  const MappedFile file(folder / "file");
  fs::create_hard_link(folder / "file", folder / "link");
  fs::permissions(folder / "file", fs::perms::owner_all);
  CHECK(refusal(MappedFile::check_all_unchanged) == "accepted");
  fs::rename(folder / "file", folder / "moved");
  CHECK(refusal(MappedFile::check_all_unchanged) == "accepted");
  std::ofstream(folder / "link", std::ios::app) << "er";
  check_refused("file changed", MappedFile::check_all_unchanged);
  check_refused("file changed", [&] { MappedFile::check_unchanged_at(file.data() + 2); });
  CHECK(refusal([&] { MappedFile::check_unchanged_at(replaced.data()); }) == "accepted");
}

TEST_CASE("files that cannot be read or written are refused with the reason") {
  const Folder folder;
  check_refused("No such file", [&] { const MappedFile file(folder / "absent"); });
  check_refused("not a regular file", [&] { const MappedFile file(folder / "."); });
  check_refused("No such file", [&] { const OutputFile file(folder / "absent/out", 1, {}); });
  check_refused("not a regular file", [&] { const OutputFile file(folder / ".", 1, {}); });
}

TEST_CASE("parallel_for runs each index once, and reports the first failure") {
  for (const int threads : {1, 2, 7}) {
    std::atomic<int64_t> sum = 0;
    parallel_for(threads, 1000, [&](int64_t i) { sum += i; });
    CHECK(sum == 499500);
    const auto fail_some = [](int64_t i) {
      if (i % 100 == 42) fail("item ", i);
    };
    CHECK(refusal([&] { parallel_for(threads, 1000, fail_some); }) == "item 42");
  }
}

TEST_CASE("a parallel_for that needs one thread leaves OpenMP's threads to the loops inside it") {
  const auto check_outermost = [](int64_t /*i*/) { CHECK(omp_get_level() == 0); };
  parallel_for(4, 1, check_outermost);
  parallel_for(1, 4, check_outermost);
}

TEST_CASE("sizes cannot overflow") {
  CHECK(checked_product(1 << 20, 1 << 20) == int64_t{1} << 40);
  check_refused("too large", [] { checked_product(int64_t{1} << 32, int64_t{1} << 32); });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
