#include "pipeline/model_hashes.h"

#include <fmt/format.h>

#include "ggml/bytes.h"
#include "ggml/checksums.h"

namespace tileq {
namespace {

void add_settings(const ModelData& model, Hasher& hasher) {
  const std::string family = model.metadata.text("general.architecture", "");
  for (const auto& [key, value] : model.metadata.entries()) {
    // The others, such as a licence, do not change what the model computes.
    if (!key.starts_with(family + '.') && !key.starts_with("tileq.rope.")) continue;
    std::string bytes = key;
    value.append_to(bytes);
    hasher.add(bytes);
  }
}

}  // namespace

ModelHashes::ModelHashes(const ModelData& model, int threads, bool trusts_checksums)
    : model_(model), threads_(threads), checksums_(model.tensors().size()) {
  if (trusts_checksums) checksums_ = stored_checksums(model);
  for (size_t i = 0; i < checksums_.size(); ++i) {
    // It may have been padded or joined to another since.
    if (model.tensors()[i].mapped() == nullptr) checksums_[i].reset();
  }
}

uint64_t ModelHashes::checksum(size_t index) {
  std::optional<uint64_t>& known = checksums_[index];
  if (known) return *known;
  const Tensor& tensor = model_.tensors()[index];
  Hasher hasher(tensor);
  hasher.add_rows(tensor, 0, tensor.rows(), threads_);
  return known.emplace(hasher.hash());
}

uint64_t ModelHashes::tensor(size_t index) {
  const Tensor& tensor = model_.tensors()[index];
  Hasher hasher;
  hasher.add(concat(tensor.name, ' ', tensor.format->name, ' ', shape_text(tensor.shape), ' ',
                    checksum(index)));
  return hasher.hash();
}

uint64_t ModelHashes::whole() {
  Hasher hasher;
  for (size_t i = 0; i < checksums_.size(); ++i) hasher.add(std::array{tensor(i)});
  add_settings(model_, hasher);
  return hasher.hash();
}

void ModelHashes::share(Ranks& ranks) {
  if (ranks.count() == 1) return;
  std::string own;
  for (size_t i = ranks.index(); i < checksums_.size(); i += ranks.count())
    append_number(own, checksum(i));
  const std::vector<std::string> all = ranks.all_gather(own);
  for (size_t i = 0; i < checksums_.size(); ++i)
    checksums_[i] = load_as<uint64_t>(&all[i % all.size()][i / all.size() * sizeof(uint64_t)]);
}

uint64_t sampled_hash(const ModelData& model) {
  std::map<std::string, const Tensor*> by_name;
  for (const Tensor& tensor : model.tensors()) by_name[tensor.name] = &tensor;
  Hasher hasher;
  for (const auto& [name, tensor] : by_name) {
    hasher.add(tensor->read(0, 1));
    hasher.add(tensor->read(tensor->rows() - 1, 1));
  }
  return hasher.hash();
}

uint64_t settings_hash(const ModelData& model) {
  Hasher hasher;
  add_settings(model, hasher);
  return hasher.hash();
}

uint64_t quick_hash(const ModelData& model) {
  Hasher hasher;
  hasher.add(std::array{sampled_hash(model)});
  add_settings(model, hasher);
  std::string stamps;
  if (const Value* checksums = model.metadata.find(kChecksumsKey)) {
    checksums->append_to(stamps);
  } else {
    for (const std::filesystem::path& file : model.files) stamps += stamp_text(file);
  }
  hasher.add(stamps);
  return hasher.hash();
}

std::string stamp_text(const std::filesystem::path& file) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(file, ignored)) return "";
  return concat(std::filesystem::file_size(file), ' ',
                std::filesystem::last_write_time(file).time_since_epoch().count(), ' ');
}

std::string hash_text(uint64_t hash) { return fmt::format("{:016x}", hash); }

std::string name_for(const std::string& circumstances) {
  Hasher hasher;
  hasher.add(circumstances);
  return hash_text(hasher.hash());
}

}  // namespace tileq
