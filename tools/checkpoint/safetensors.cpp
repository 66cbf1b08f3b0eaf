#include "tools/checkpoint/safetensors.h"

#include <set>

#include "base/placeholder.h"
#include "ggml/bytes.h"
#include "ggml/gguf.h"
#include "tools/checkpoint/json_file.h"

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

void read_file(const fs::path& path, Safetensors& result) {
  const auto file = std::make_shared<const MappedFile>(path);
  concerning_json(path, [&] {
    refuse_placeholder(file->text());
    ByteReader reader(file->text());
    const auto header_bytes = reader.number<uint64_t>();
    if (header_bytes > kMaxJsonBytes) {
      fail("it is not a safetensors file: its header would be ", header_bytes, " bytes");
    }
    const Json header = parse_json(reader.take(header_bytes), file.get(), kMaxTensors);
    if (!header.is_object()) fail("its header is not a JSON object");
    for (const auto& entry : header.items()) {
      if (entry.key() == "__metadata__") continue;
      concerning("tensor " + entry.key(), [&] {
        const StoredTensor tensor =
            parse_entry(entry.value(), file, static_cast<int64_t>(reader.position()));
        if (!result.tensors.emplace(entry.key(), tensor).second) fail("another shard has it too");
      });
    }
  });
  result.files.push_back(path);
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

}  // namespace

Safetensors read_safetensors(const fs::path& folder) {
  const fs::path index_path = weights_file(folder);
  Safetensors result;
  if (index_path.extension() != ".json") {
    read_file(index_path, result);
    return result;
  }
  const Json index = read_json(index_path);
  const auto shard_of = concerning_json(index_path, [&] {
    return required<std::map<std::string, std::string>>(index, "weight_map");
  });
  result.files.push_back(index_path);
  std::set<std::string> done;
  for (const auto& [name, shard] : shard_of) {
    if (fs::path(shard).has_parent_path()) {
      fail(index_path.string(), ": the shard ", shard, " is not in the same folder");
    }
    if (!fs::exists(folder / shard)) {
      fail(index_path.string(), ": the shard ", shard, ", which holds ", name,
           ", is missing; fetch the whole checkpoint again");
    }
    if (done.insert(shard).second) read_file(folder / shard, result);
    if (!result.tensors.contains(name)) {
      fail((folder / shard).string(), ": tensor ", name, " is missing, though the index lists it");
    }
  }
  return result;
}

}  // namespace tileq
