#include "pipeline/topology.h"

#include "backends/cpu/backend.h"
#include "base/os/cgroup.h"
#include "models/checkpoint/checkpoint.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("threads");

TEST_CASE("a topology counts physical cores, and the nodes that have any") {
  const Topology server("pack:2 numa:2 core:16 pu:2");
  CHECK(server.cores() == 64);
  CHECK(server.all_nodes()->count() == 4);
  CHECK(server.current_node()->count() == 1);
  CHECK(server.current_node()->cores() == 16);
  // Each package has a second kind of memory.
  CHECK(Topology("pack:2 [numa] [numa] core:4 pu:1").all_nodes()->count() == 2);
  CHECK(Topology("pu:3").cores() == 3);
  check_refused("does not describe", [] { Topology("many"); });
  CHECK(usual_threads() >= 1);
  CHECK(usual_threads() <= default_threads());
}

TEST_CASE("a control group's quota is the least of its own and those above it") {
  const Folder folder;
  const auto put = [&](const std::string& name, const char* text) {
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, text);
  };
  CHECK(!cpu_quota(folder / ""));
  put("proc/self/cgroup", "0::/jobs/one\n");
  put("sys/fs/cgroup/jobs/one/cpu.max", "max 100000\n");
  CHECK(!cpu_quota(folder / ""));
  put("sys/fs/cgroup/jobs/cpu.max", "650000 100000\n");
  CHECK(cpu_quota(folder / "") == 6);
  put("sys/fs/cgroup/jobs/one/cpu.max", "20000 100000\n");
  CHECK(cpu_quota(folder / "") == 1);

  // Version 1, in a container that sees its own group as the top.
  put("proc/self/cgroup", "5:cpuset:/jobs\n3:cpu,cpuacct:/docker/abc\n");
  put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000\n");
  put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  CHECK(!cpu_quota(folder / ""));
  put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
  CHECK(cpu_quota(folder / "") == 4);

  CHECK(!memory_quota(folder / ""));
  put("proc/self/cgroup", "0::/jobs/one\n");
  put("sys/fs/cgroup/jobs/one/memory.max", "max\n");
  put("sys/fs/cgroup/jobs/memory.max", "9000000000\n");
  CHECK(memory_quota(folder / "") == 9000000000);
  put("sys/fs/cgroup/jobs/one/memory.high", "7000\n");
  CHECK(memory_quota(folder / "") == 7000);
  put("proc/self/cgroup", "4:memory:/slurm/job\n");
  put("sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes", "5000\n");
  CHECK(memory_quota(folder / "") == 5000);
}

TEST_CASE("64 threads on four nodes give one thread's logits") {
  const auto nodes = Topology("numa:4 core:16 pu:1").all_nodes();
  for (const char* name : {"llama", "qwen3-moe"}) {
    const ModelData data = open_model(data_path("checkpoints") / name, Need::kWeights);
    const std::vector<int32_t> tokens = {1, 5, 9, 2, 7, 3};
    for (const int64_t batch : {1, 6}) {
      CHECK(logits_of(data, *cpu::make_backend({.threads = 64, .numa = nodes}), tokens, 1, batch) ==
            logits_of(data, *cpu::make_backend({.threads = 1}), tokens, 1, batch));
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
