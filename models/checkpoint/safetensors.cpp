#include "models/checkpoint/safetensors.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/placeholder.h"
#include "ggml/bytes.h"
#include "ggml/gguf.h"
#include "models/checkpoint/json_file.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

StoredTensor parse_entry(const Json& entry, const std::shared_ptr<const MappedFile>& file,
                         int64_t data_start) {
  const auto ends = required<std::vector<int64_t>>(entry, "data_offsets");
  if (ends.size() != 2 || ends[0] < 0 || ends[1] < ends[0]) {
    fail("its data_offsets are not a range");
  }
  if (ends[1] > file->size() - data_start) {
    fail("the file is cut short: the tensor ends at byte ",
         static_cast<uint64_t>(ends[1]) + data_start, ", but the file has ", file->size());
  }
  return {required<std::string>(entry, "dtype"), required<std::vector<int64_t>>(entry, "shape"),
          file, data_start + ends[0], ends[1] - ends[0]};
}

using StoredTensors = std::map<std::string, StoredTensor>;

// The format has no checksums, so this is all that shows bytes added by a badly resumed download.
void check_coverage(const StoredTensors& tensors, int64_t data_start, int64_t file_size) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> ranges;
  for (const auto& [name, tensor] : tensors) ranges.emplace_back(tensor.offset, tensor.bytes, name);
  std::ranges::sort(ranges);
  int64_t end = data_start;
  std::string_view previous;
  for (const auto& [offset, bytes, name] : ranges) {
    if (offset < end) fail("the file is damaged: tensors ", previous, " and ", name, " overlap");
    if (offset > end) {
      fail("the file is damaged: the ", offset - end, " bytes before tensor ", name,
           " belong to no tensor");
    }
    end += bytes;
    previous = name;
  }
  if (end != file_size) {
    fail("the file is damaged: it is ", file_size - end,
         " bytes longer than its tensors, as after a badly resumed download; fetch it again");
  }
}

StoredTensors read_file(const fs::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  StoredTensors tensors;
  concerning_json(path, [&] {
    refuse_placeholder(file->text());
    ByteReader reader(file->text());
    const auto header_bytes = reader.number<uint64_t>();
    if (header_bytes > kMaxJsonBytes) {
      fail("it is not a safetensors file: its header would be ", header_bytes, " bytes");
    }
    const Json header = parse_json(reader.take(header_bytes), file.get(), kMaxTensors);
    if (!header.is_object()) fail("its header is not a JSON object");
    const auto data_start = static_cast<int64_t>(reader.position());
    for (const auto& entry : header.items()) {
      if (entry.key() == "__metadata__") continue;
      tensors[entry.key()] = concerning(
          "tensor " + entry.key(), [&] { return parse_entry(entry.value(), file, data_start); });
    }
    check_coverage(tensors, data_start, file->size());
  });
  return tensors;
}

// A safetensors file, or an index of them. AutoGPTQ names them after its settings.
fs::path weights_file(const fs::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (fs::exists(folder / name)) return folder / name;
  }
  for (const std::string_view ending : {".safetensors.index.json", ".safetensors"}) {
    std::set<fs::path> found;
    for (const auto& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      if (name.ends_with(ending) && !name.starts_with('.')) found.insert(entry.path());
    }
    if (found.empty()) continue;
    if (found.begin()->filename().string().find("-of-") != std::string::npos) {
      fail(folder.string(), " has shards, but no model.safetensors.index.json; fetch that too");
    }
    if (found.size() == 1) return *found.begin();
    fail(folder.string(), " has several files that end in ", ending,
         "; keep one, or rename it model", ending);
  }
  fail(folder.string(),
       " has neither model.safetensors nor model.safetensors.index.json. Weights in PyTorch's "
       "pickle format have to be saved as safetensors first");
}

bool leaves_folder(const fs::path& name) {
  return name.is_absolute() ||
         std::any_of(name.begin(), name.end(), [](const fs::path& part) { return part == ".."; });
}

// Like transformers, this takes from the index only the names of the shards, and those start from
// the model's folder wherever the index lies.
Safetensors read_shards(const fs::path& folder, const fs::path& index_path) {
  const Json index = read_json(index_path);
  Safetensors result{.files = {index_path}};
  result.absent = concerning_json(index_path, [&] {
    return required<std::map<std::string, std::string>>(index, "weight_map");
  });
  std::map<std::string, std::string> shards;  // Each with a tensor that it should hold.
  for (const auto& [name, shard] : result.absent) shards.emplace(shard, name);
  for (const auto& [shard, example] : shards) {
    const fs::path path = folder / shard;
    if (leaves_folder(shard)) {
      fail(index_path.string(), ": the shard ", shard, " is outside the model's folder");
    }
    if (!fs::exists(path)) {
      fail(index_path.string(), ": the shard ", shard, ", which holds ", example,
           ", is missing; fetch the whole checkpoint again");
    }
    result.files.push_back(path);
    for (const auto& [name, tensor] : read_file(path)) {
      if (!result.tensors.emplace(name, tensor).second) {
        fail(path.string(), ": tensor ", name, ": another shard has it too");
      }
      const auto listed = result.absent.extract(name);
      if (listed.empty() || listed.mapped() != shard) result.misplaced.push_back(name);
    }
  }
  return result;
}

}  // namespace

Safetensors read_safetensors(const fs::path& folder, const std::string& name) {
  if (leaves_folder(name)) {
    fail(folder.string(), ": its weights, ", name, ", are outside the model's folder");
  }
  const fs::path path = name.empty() ? weights_file(folder) : folder / name;
  return path.extension() == ".json" ? read_shards(folder, path)
                                     : Safetensors{read_file(path), {path}};
}

}  // namespace tileq
