#pragma once

#include "ggml/bytes.h"
#include "models/checkpoint/json_file.h"
#include "tests/support.h"

namespace tileq::test {

// A safetensors file, to be changed.
struct EditedWeights {
  explicit EditedWeights(const fs::path& path) {
    const std::string file = read_file(path);
    ByteReader reader(file);
    header = Json::parse(reader.text());
    header.erase("__metadata__");
    data = file.substr(reader.position());
  }

  char* bytes(const std::string& name) {
    return &data[header.at(name)["data_offsets"][0].get<size_t>()];
  }
  void add(const std::string& name, const std::string& dtype, int64_t count,
           const std::string& bytes) {
    header[name] = {{"dtype", dtype},
                    {"shape", {count}},
                    {"data_offsets", {data.size(), data.size() + bytes.size()}}};
    data += bytes;
  }
  void rename(const std::string& from, const std::string& to) {
    header[to] = Json(header.at(from));
    header.erase(from);
  }

  void save_verbatim(const fs::path& path) const {
    std::string file;
    append_text(file, header.dump());
    write_file(path, file + data);
  }
  // With the tensors laid end to end again, so that entries may be dropped or share their bytes.
  void save(const fs::path& path) const {
    EditedWeights packed = *this;
    packed.data.clear();
    for (Json& entry : packed.header) {
      const auto [begin, end] = entry["data_offsets"].get<std::pair<size_t, size_t>>();
      entry["data_offsets"] = {packed.data.size(), packed.data.size() + end - begin};
      packed.data += data.substr(begin, end - begin);
    }
    packed.save_verbatim(path);
  }

  Json header;
  std::string data;
};

inline void edit_json(const fs::path& path, const std::function<void(Json&)>& change) {
  Json json = read_json(path);
  change(json);
  write_file(path, json.dump());
}

}  // namespace tileq::test
