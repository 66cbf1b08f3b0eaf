#include "pipeline/jobs/resources.h"

#include "pipeline/model_hashes.h"
#include "pipeline/os/os.h"

namespace tileq {

void list_resources(OptionList& list, RunOptions& run) {
  list.add("--max-memory", &run.max_memory,
           "The most that a process may hold, such as 24G, or \"least\"; by default what is free")
      .reads("least", kLeastMemory)
      .size()
      .between(0, 1e16)
      .shows("");
  list.add("--work-dir", &run.work_dir, "Where to keep unfinished work; all ranks must see it")
      .file();
}

void list_estimating(OptionList& list, bool& dry_run) {
  list.add("--dry-run", &dry_run, "Only estimate the memory, the disk and the time");
}

std::filesystem::path work_path_of(const std::filesystem::path& output, const RunOptions& run) {
  if (run.work_dir.empty()) return beside(output, kWorkEnding);
  // Outputs in different folders may have one name.
  return std::filesystem::path(run.work_dir) /
         concat(name_for(std::filesystem::absolute(output).lexically_normal()), kWorkEnding);
}

MemoryCap memory_cap(const RunOptions& run) {
  os::trim_heap();  // Building a tokenizer leaves much behind.
  return {static_cast<int64_t>(run.max_memory), run.threads, *run.ranks};
}

LateChecksums check_now_or_later(const ModelData& model, const std::string& path,
                                 const RunOptions& run, const MemoryCap& cap) {
  Ranks& ranks = *run.ranks;
  if (run.ignore_checksums || (cap.fits(model.bytes()) && ranks.count() == 1)) {
    refuse_damage(model, path, run);
    return {};
  }
  LateChecksums checksums(model, path, run.threads);
  if (!cap.fits(model.bytes())) return checksums;
  for (int64_t i = 0; i < std::ssize(model.tensors()); ++i) {
    if (!ranks.takes(i)) checksums.skip(model.tensors()[i].name);
  }
  checksums.check_rest();
  ranks.barrier();
  return {};
}

std::unique_ptr<WorkFolder> work_folder_of(const std::filesystem::path& output,
                                           const RunOptions& run, int64_t bytes) {
  return std::make_unique<WorkFolder>(work_path_of(output, run), bytes, *run.ranks);
}

std::unique_ptr<WorkFolder> work_folder_named(const std::string& name, const RunOptions& run,
                                              const Estimate& needs, Monitor& monitor) {
  const auto open_in = [&](const std::filesystem::path& parent) {
    return std::make_unique<WorkFolder>(parent / concat(name, kWorkEnding), needs.disk_bytes,
                                        *run.ranks);
  };
  if (!run.work_dir.empty()) return open_in(run.work_dir);
  try {
    return open_in(cache_folder());
  } catch (const Error& error) {
    if (needs.is_layerwise || run.ranks->count() > 1)
      throw SystemError(concat(error.what(), "; --work-dir names another place"));
    monitor.log(concat("note: this run cannot be resumed: ", error.what()));
    return std::make_unique<WorkFolder>();
  }
}

void work_in(WorkFolder& folder, bool resume, Monitor& monitor, const std::function<void()>& job) {
  if (folder.has_earlier_work() && !resume)
    monitor.log("starting afresh; --resume would have reused " + folder.path().string());
  const RescueScope rescue(monitor, [&] { return folder.advice(); });
  try {
    folder.hold_work_of(job);
  } catch (const Error&) {
    if (const std::string advice = folder.advice(); !advice.empty()) monitor.log(advice);
    throw;
  }
}

}  // namespace tileq
