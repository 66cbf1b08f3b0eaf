#include "models/checkpoint/holes.h"

#include <algorithm>

#include "models/checkpoint/safetensors.h"

namespace tileq {
namespace {

constexpr int64_t kSamples = 2048;
constexpr int64_t kLeastStride = 2048;
constexpr int64_t kWindow = 64;  // Real weights do not have so many zero bytes in a row by chance.

struct Extent {
  std::string name;
  int64_t bytes;
  int64_t row_bytes;
};
using Extents = std::map<int64_t, Extent>;  // By offset.

bool is_dense(std::string_view bytes) {
  return 4 * std::ranges::count(bytes, '\0') < 3 * std::ssize(bytes);
}

// The tensor that shows the zeros from `first` to `end` to be damage, or null.
const Extent* victim_of(std::string_view file, const Extents& extents, int64_t first, int64_t end) {
  for (auto next = extents.lower_bound(first); next != extents.end() && next->first < end; ++next) {
    const auto& [offset, extent] = *next;
    if (extent.name.ends_with("norm.weight") && offset + extent.bytes <= end) return &extent;
  }
  const auto after = extents.upper_bound(first);
  if (after == extents.begin()) return nullptr;
  const auto& [offset, extent] = *std::prev(after);
  const int64_t column = (first - offset) % extent.row_bytes;
  const int64_t rest = extent.row_bytes - column;
  const bool cuts_a_row = first - offset >= extent.row_bytes && first < offset + extent.bytes &&
                          column > 0 && rest >= kWindow && end - first >= rest + extent.row_bytes;
  return cuts_a_row && is_dense(file.substr(first - std::min(first, kWindow), kWindow)) &&
                 is_dense(file.substr(first - extent.row_bytes, kWindow))
             ? &extent
             : nullptr;
}

void refuse_holes(const MappedFile& file, const Extents& extents) {
  const std::string_view bytes = file.text();
  const int64_t stride = std::max(kLeastStride, file.size() / kSamples);
  for (int64_t at = stride; at < file.size(); at += stride) {
    int64_t end = at;
    if (bytes.substr(at, kWindow).find_first_not_of('\0') == std::string_view::npos) {
      const auto first = static_cast<int64_t>(bytes.find_last_not_of('\0', at) + 1);
      end = static_cast<int64_t>(std::min(bytes.find_first_not_of('\0', at), bytes.size()));
      if (const Extent* victim =
              end - first < 2 * stride ? nullptr : victim_of(bytes, extents, first, end)) {
        fail("tensor ", victim->name, " is damaged: the ", end - first, " bytes from byte ", first,
             " of its file are zeros, as in an unfinished download");
      }
    }
    file.release(at, end - at + 1);
    at = end;
  }
}

}  // namespace

void refuse_holes(const ModelData& model) {
  std::map<std::shared_ptr<const MappedFile>, Extents> files;
  for (const std::filesystem::path& path : model.files) {
    if (path.extension() != ".safetensors") continue;
    for (const auto& [name, stored] :
         read_safetensors(path.parent_path(), path.filename()).tensors) {
      int64_t row_bytes = stored.bytes;
      for (size_t axis = 0; axis + 1 < stored.shape.size(); ++axis)
        row_bytes /= std::max<int64_t>(1, stored.shape[axis]);
      if (row_bytes > 0) files[stored.file][stored.offset] = {name, stored.bytes, row_bytes};
    }
  }
  const bool is_gguf = files.empty();
  for (const Tensor& tensor : model.tensors()) {
    if (const MappedRows* rows = is_gguf ? tensor.mapped() : nullptr)
      files[rows->file][rows->start] = {tensor.name, tensor.bytes(), rows->stride};
  }
  for (const auto& [file, extents] : files) refuse_holes(*file, extents);
}

}  // namespace tileq
