#include "ggml/checksums.h"

#define XXH_INLINE_ALL  // There is then no library to link, for any target.
#include <xxhash.h>

#include <algorithm>
#include <iomanip>
#include <map>
#include <mutex>
#include <sstream>

#include "base/cancel.h"
#include "base/parallel.h"
#include "ggml/gguf.h"

namespace tileq {
namespace {

std::string checksum_entry(const Tensor& tensor, uint64_t hash) {
  std::ostringstream digits;
  digits << std::hex << std::setfill('0') << std::setw(16) << hash;
  return concat(tensor.format->name, ':', digits.str(), ':', tensor.name);
}

std::map<std::string, std::string> entries_by_name(const Metadata& metadata) {
  std::map<std::string, std::string> entries;
  if (metadata.find(kChecksumsKey) == nullptr) return entries;
  for (const std::string& entry : metadata.texts(kChecksumsKey, kMaxTensors)) {
    const size_t second_colon = entry.find(':', entry.find(':') + 1);
    if (second_colon == std::string::npos) {
      fail("key ", kChecksumsKey, ": the entry '", entry, "' is damaged");
    }
    entries[entry.substr(second_colon + 1)] = entry;
  }
  return entries;
}

uint64_t hash_finite_rows(const Tensor& tensor) {
  Hasher hasher(tensor);
  for (int64_t first = 0; first < tensor.rows(); first += tensor.rows_per_piece()) {
    check_cancelled();
    const auto bytes = tensor.read(first, std::min(tensor.rows_per_piece(), tensor.rows() - first));
    tensor.check_finite(bytes, first);
    hasher.add(bytes);
  }
  return hasher.hash();
}

uint64_t hash_rows(const Tensor& tensor) {
  if (tensor.mapped() == nullptr) return hash_finite_rows(tensor);
  Hasher hasher(tensor);
  hasher.add_rows(tensor, 0, tensor.rows());
  return hasher.hash();
}

Verification verify(const ModelData& model, int threads, uint64_t (*hash)(const Tensor&)) {
  const auto entries = entries_by_name(model.metadata);
  Verification result{.problems = std::vector<std::string>(model.tensors().size())};
  std::mutex mutex;
  parallel_for(threads, std::ssize(model.tensors()), [&](int64_t i) {
    const Tensor& tensor = model.tensors()[i];
    try {
      const std::string actual = checksum_entry(tensor, hash(tensor));
      const auto stored = entries.find(tensor.name);
      const std::lock_guard lock(mutex);
      if (stored == entries.end() ||
          !stored->second.starts_with(concat(tensor.format->name, ':'))) {
        ++result.unchecked;
      } else if (stored->second == actual) {
        ++result.matched;
      } else {
        fail("tensor ", tensor.name, ": its bytes do not match its checksum");
      }
    } catch (const SystemError&) {
      throw;
    } catch (const Error& error) {
      result.problems[i] = error.what();
    }
  });
  std::erase(result.problems, "");
  std::ranges::copy(missing_tensors(model), std::back_inserter(result.problems));
  return result;
}

}  // namespace

struct Hasher::State : XXH3_state_t {};

Hasher::Hasher() : state_(std::make_shared<State>()) { XXH3_64bits_reset(state_.get()); }

Hasher::Hasher(const Tensor& tensor) : Hasher() { add(tensor.column_order); }

void Hasher::add(const void* bytes, size_t count) {
  XXH3_64bits_update(state_.get(), bytes, count);
}

void Hasher::add_rows(const Tensor& tensor, int64_t first, int64_t count, int threads) {
  constexpr int64_t kPieceBytes = 4 << 20;
  const MappedRows* rows = tensor.mapped();
  const int64_t piece = std::max<int64_t>(1, kPieceBytes / tensor.row_bytes());
  for (const int64_t end = first + count; first < end; first += piece) {
    check_cancelled();
    count = std::min(piece, end - first);
    if (rows == nullptr) {
      add(tensor.read(first, count, threads));
      continue;
    }
    rows->file->check_unchanged();  // Touching what was cut off would be a bus error.
    rows->populate(first, count);
    add(rows->row(first), count * rows->stride);
    rows->release(first, count);
  }
}

uint64_t Hasher::hash() const { return XXH3_64bits_digest(state_.get()); }

std::vector<std::optional<uint64_t>> stored_checksums(const ModelData& model) {
  std::map<std::string, std::string> entries = entries_by_name(model.metadata);
  std::vector<std::optional<uint64_t>> hashes;
  for (const Tensor& tensor : model.tensors()) {
    const std::string& entry = entries[tensor.name];
    const uint64_t hash = std::strtoull(&entry[entry.find(':') + 1], nullptr, 16);
    hashes.push_back(entry == checksum_entry(tensor, hash) ? std::optional(hash) : std::nullopt);
  }
  return hashes;
}

std::vector<std::string> missing_tensors(const ModelData& model) {
  const auto entries = entries_by_name(model.metadata);
  const auto is_stranger = [&](const Tensor& tensor) { return !entries.contains(tensor.name); };
  std::vector<std::string> problems;
  if (std::ranges::none_of(model.tensors(), is_stranger)) return problems;
  for (const auto& entry : entries) {
    if (model.find(entry.first) == nullptr)
      problems.push_back("tensor " + entry.first + ": it has a checksum, but is missing");
  }
  return problems;
}

void store_checksums(const ModelData& model, std::span<const uint64_t> hashes, Metadata& metadata) {
  std::vector<std::string> entries;
  for (size_t i = 0; i < hashes.size(); ++i) {
    entries.push_back(checksum_entry(model.tensors()[i], hashes[i]));
  }
  // Moved to the end, so that a file does not depend on its history.
  metadata.erase(kChecksumsKey);
  metadata.set(kChecksumsKey, Value::array(entries));
}

Verification verify_tensors(const ModelData& model, int threads) {
  return verify(model, threads, hash_finite_rows);
}

Verification verify_checksums(const ModelData& model, int threads) {
  return verify(model, threads, hash_rows);
}

}  // namespace tileq
