// What the long jobs share: their options for memory and disk, and their work folder.
#pragma once

#include "pipeline/loading.h"
#include "pipeline/sweep/forecast.h"
#include "pipeline/sweep/late_checksums.h"
#include "pipeline/sweep/memory.h"
#include "pipeline/work_folder.h"

namespace tileq {

// --max-memory and --work-dir.
void list_resources(OptionList& list, RunOptions& run);
void list_estimating(OptionList& list, bool& dry_run);

// Beside the output, or else in --work-dir.
std::filesystem::path work_path_of(const std::filesystem::path& output, const RunOptions& run);

// Every rank must call the functions below.
MemoryCap memory_cap(const RunOptions& run);

// Refuses damage now if the model fits in memory, with the tensors shared out. Otherwise that is
// left to the result.
LateChecksums check_now_or_later(const ModelData& model, const std::string& path,
                                 const RunOptions& run, const MemoryCap& cap);

std::unique_ptr<WorkFolder> work_folder_of(const std::filesystem::path& output,
                                           const RunOptions& run, int64_t bytes);
// For a job without an output: in the cache, or else in --work-dir. A job that fits in memory does
// without a disk, if the cache cannot be used.
std::unique_ptr<WorkFolder> work_folder_named(const std::string& name, const RunOptions& run,
                                              const Estimate& needs, Monitor& monitor);

// WorkFolder::hold_work_of, which also tells the user how to go on from a stop.
void work_in(WorkFolder& folder, bool resume, Monitor& monitor, const std::function<void()>& job);

}  // namespace tileq
