#include "pipeline/jobs/imatrix_progress.h"

#include "base/cancel.h"
#include "ggml/bytes.h"

namespace tileq {
namespace {

void reduce(Imatrix::Entry& entry, Ranks& ranks) {
  ranks.reduce(entry.sums);
  ranks.reduce(entry.counts);
}

}  // namespace

void refuse_other_than_imatrix(const std::string& path) {
  if (!std::filesystem::is_regular_file(path) || std::filesystem::file_size(path) == 0) return;
  concerning("the output exists, and was left alone", [&] { read_imatrix(path); });
}

void reduce(Imatrix& imatrix, Ranks& ranks) {
  for (auto& [name, entry] : imatrix.entries) reduce(entry, ranks);
}

SavedChunks::SavedChunks(const ImatrixOptions& options, const ModelData& data,
                         std::span<const std::filesystem::path> inputs, const Chunks& chunks,
                         Monitor& monitor)
    : options_(options),
      data_(data),
      chunks_(chunks),
      path_(beside(options.output, kPartialEnding)) {
  if (!options.run.ranks->is_first()) return;
  refuse_other_than_imatrix(path_);
  check_writable(path_, inputs);
  if (!std::filesystem::exists(path_)) return;
  if (!options.resume) {
    monitor.warn("starting afresh; --resume would have reused " + path_);
    return;
  }
  resumed_ = read_imatrix(path_);
  if (resumed_.chunks > chunks.count() ||
      resumed_.datasets != std::vector{fingerprint(resumed_.chunks)}) {
    fail(path_, " is of another model, text or options; leave out --resume to start afresh");
  }
  monitor.log(concat("reused ", resumed_.chunks, " chunks"));
}

// Stands for all that the sums depend on. A row of each tensor is enough to tell models apart.
std::string SavedChunks::fingerprint(int64_t chunks) const {
  Hasher hasher;
  hasher.add(concat(chunks_.context, ' ', options_.process_output));
  for (const Tensor& tensor : data_.tensors()) hasher.add(tensor.read(0, 1));
  for (int64_t i = 0; i < chunks; ++i) hasher.add(chunks_.chunk(i));
  return concat("hash ", hasher.hash());
}

void SavedChunks::set(const Imatrix& own) {
  if (!options_.run.ranks->is_first()) return;
  const auto lock = lock_drafts();
  done_ = own;
  done_.merge(resumed_);
  done_.datasets = own.datasets;
}

std::string SavedChunks::save() const {
  const auto lock = lock_drafts();
  if (done_.chunks == 0) return "";
  const CancelScope shield(nullptr);
  Imatrix saved = done_;
  saved.datasets = {fingerprint(done_.chunks)};
  write_imatrix(saved, path_, ImatrixForm::kGguf);
  return concat("--resume goes on from the ", done_.chunks, " chunks in ", path_);
}

void SavedChunks::remove() {
  const auto lock = lock_drafts();
  std::filesystem::remove(path_);
  done_ = {};
}

StageCalls SavedLayers::calls(bool resume) {
  int64_t stages = 0;
  while (resume && ranks_.is_first() && folder_.find<std::string>(concat(start_, stages))) ++stages;
  return {ranks_.from_first(stages), [this](int64_t reused) { load(reused); },
          [this](int64_t stage) { save(stage); }};
}

// A stage's entries are those that have seen their first tokens. The first rank always has some.
void SavedLayers::save(int64_t stage) {
  std::string names;
  for (const auto& [name, entry] : imatrix_.entries) {
    if (std::ranges::max(entry.counts) > 0 && saved_.insert(name).second) append_text(names, name);
  }
  names = ranks_.from_first(names);
  std::string bytes;
  for (ByteReader reader(names); reader.remaining() > 0;) {
    const std::string name(reader.text());
    Imatrix::Entry& entry = imatrix_.entries.at(name);
    reduce(entry, ranks_);
    append_text(bytes, name);
    bytes += bytes_of<double>(entry.sums);
    bytes += bytes_of<double>(entry.counts);
  }
  if (ranks_.is_first()) folder_.put(concat(start_, stage), bytes);
}

void SavedLayers::load(int64_t stages) {
  for (int64_t stage = 0; stage < stages && ranks_.is_first(); ++stage) {
    const auto bytes = folder_.get<std::string>(concat(start_, stage));
    for (ByteReader reader(bytes); reader.remaining() > 0;) {
      const std::string name(reader.text());
      saved_.insert(name);
      Imatrix::Entry& entry = imatrix_.entries.at(name);
      for (double& sum : entry.sums) sum = reader.number<double>();
      for (double& count : entry.counts) count = reader.number<double>();
    }
  }
}

}  // namespace tileq
