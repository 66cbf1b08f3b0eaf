#include "pipeline/model_hashes.h"

#include <fmt/format.h>

#include "base/arithmetic.h"
#include "base/parallel.h"
#include "ggml/checksums.h"

namespace tileq {

uint64_t ModelHashes::tensor(size_t index) {
  if (tensors_[index] != 0) return tensors_[index];
  const Tensor& tensor = model_.tensors()[index];
  const int64_t piece = ceil_div(tensor.rows_per_piece(), 8);
  std::vector<uint64_t> pieces(ceil_div(tensor.rows(), piece));
  parallel_for(threads_, std::ssize(pieces), [&](int64_t i) {
    Hasher hasher;
    hasher.add(tensor.read(i * piece, std::min(piece, tensor.rows() - i * piece)));
    pieces[i] = hasher.hash();
  });
  Hasher hasher(tensor);
  hasher.add(concat(tensor.name, ' ', tensor.format->name, ' ', shape_text(tensor.shape)));
  hasher.add(pieces);
  return tensors_[index] = hasher.hash();
}

uint64_t ModelHashes::whole() {
  Hasher hasher;
  for (size_t i = 0; i < tensors_.size(); ++i) hasher.add(std::array{tensor(i)});
  const std::string family = model_.metadata.text("general.architecture", "");
  for (const auto& [key, value] : model_.metadata.entries()) {
    // The others, such as a licence, do not change what the model computes.
    if (!key.starts_with(family + '.') && !key.starts_with("tileq.rope.")) continue;
    std::string bytes = key;
    value.append_to(bytes);
    hasher.add(bytes);
  }
  return hasher.hash();
}

std::string hash_text(uint64_t hash) { return fmt::format("{:016x}", hash); }

}  // namespace tileq
