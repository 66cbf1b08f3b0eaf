#include "weights.h"

#include <ggml-backend-impl.h>
#include <ggml-impl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <fstream>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tileq::plugin {
namespace {

constexpr size_t kAlignment = 64;
// The kernels pad a matrix to 64 rows.
constexpr int64_t kLeastRows = 16;

// By name, since ggml's forks give one id to different types.
std::optional<tileq_type> find_type(ggml_type type) {
  tileq_tensor block{.rank = 1, .shape = {ggml_blck_size(type)}};
  if (block.shape[0] == 0 || tileq_type_named(ggml_type_name(type), &block.type) != TILEQ_OK)
    return {};
  const std::vector<uint8_t> zeros(ggml_type_size(type));
  block.data = zeros.data();
  block.bytes = std::ssize(zeros);
  std::vector<float> decoded(block.shape[0]);
  if (tileq_decode(&block, 0, 1, decoded.data()) != TILEQ_OK) return {};
  return block.type;
}

std::optional<tileq_type> type_of(const ggml_tensor& tensor) {
  static const auto kTypes = [] {
    std::array<std::optional<tileq_type>, GGML_TYPE_COUNT> types;
    for (size_t i = 0; i < types.size(); ++i) types[i] = find_type(static_cast<ggml_type>(i));
    return types;
  }();
  return tensor.ne[3] == 1 && ggml_is_contiguous(&tensor) ? kTypes.at(tensor.type) : std::nullopt;
}

// The output matrix, which may be the embeddings again, and the routers.
bool is_sensitive(std::string_view name) {
  return name == "output.weight" || name == "token_embd.weight" ||
         name.ends_with(".ffn_gate_inp.weight");
}

// llama.cpp keeps its file mapped, and those pages would count as a second copy of the weights.
// Only a shared mapping can lose its pages and keep its contents.
void release_if_mapped(const void* data, size_t size) {
  const auto start = reinterpret_cast<uintptr_t>(data);
  std::ifstream mappings("/proc/self/maps");
  uintptr_t first = 0;
  uintptr_t end = 0;
  char dash = 0;
  for (std::string rest;
       mappings >> std::hex >> first >> dash >> end && std::getline(mappings, rest);) {
    if (start < first || start + size > end || !rest.starts_with(" r--s")) continue;
    const size_t before = start % sysconf(_SC_PAGESIZE);
    madvise(static_cast<char*>(const_cast<void*>(data)) - before, before + size, MADV_DONTNEED);
    return;
  }
}

// One tensor. What cannot be panels stays as bytes, which ggml copies out when it needs them.
class Weights {
 public:
  explicit Weights(const ggml_tensor& tensor) : tensor_(tensor) {}

  size_t whole_size() const { return ggml_nbytes(&tensor_); }
  const tileq_matrix* matrix() const { return matrix_.get(); }

  // Written in parts, it is packed when the last arrives.
  void write(const void* data, size_t offset, size_t size) {
    if (size == whole_size() && pack(data)) return release_if_mapped(data, size);
    keep_bytes();
    matrix_.reset();
    std::memcpy(&bytes_[offset], data, size);
    if (offset > 0 && offset + size == whole_size()) pack(bytes_.data());
  }

  // Contexts that share a model may read at once.
  void read(void* data, size_t offset, size_t size) {
    const std::lock_guard lock(reading_);
    if (matrix_ && ++reads_ == 2) {
      GGML_LOG_WARN("tileq: ggml reads %s itself, so it is held twice and copied for each use\n",
                    tensor_.name);
      keep_bytes();
    }
    copy_out(static_cast<uint8_t*>(data), offset, size);
  }

 private:
  bool pack(const void* data) {
    const std::optional<tileq_type> type = type_of(tensor_);
    if (!type) return false;
    const tileq_tensor view{.name = tensor_.name,
                            .type = *type,
                            .rank = 3,
                            .shape = {tensor_.ne[0], tensor_.ne[1], tensor_.ne[2]},
                            .data = data,
                            .bytes = static_cast<int64_t>(whole_size())};
    const auto create = tensor_.ne[2] > 1 ? tileq_stack_create : tileq_matrix_create;
    tileq_matrix* matrix = nullptr;
    if (create(&view, is_sensitive(tensor_.name) ? TILEQ_SENSITIVE : 0, 0, &matrix) != TILEQ_OK) {
      GGML_LOG_WARN("tileq: %s. It is left to ggml, which must copy it for each use\n",
                    tileq_error());
      return false;
    }
    matrix_.reset(matrix);
    bytes_ = std::vector<uint8_t>();
    return true;
  }

  void keep_bytes() {
    if (!bytes_.empty()) return;
    std::vector<uint8_t> whole(whole_size());
    copy_out(whole.data(), 0, whole_size());
    bytes_ = std::move(whole);
  }

  void copy_out(uint8_t* out, size_t offset, size_t size) const {
    if (!bytes_.empty()) {
      std::copy_n(&bytes_[offset], size, out);
    } else if (matrix_) {
      const size_t stride = tensor_.nb[1];
      const size_t first = offset / stride;
      const size_t rows = (offset + size + stride - 1) / stride - first;
      std::vector<uint8_t> bytes(rows * stride);
      if (tileq_matrix_read(matrix(), static_cast<int64_t>(first), static_cast<int64_t>(rows), 1,
                            bytes.data()) != TILEQ_OK) {
        GGML_ABORT("tileq: %s", tileq_error());  // ggml gives a read no other way to fail.
      }
      std::copy_n(&bytes[offset % stride], size, out);
    } else {
      std::fill_n(out, size, 0);
    }
  }

  ggml_tensor tensor_;  // A copy, for its name and shape: a buffer may outlive its tensors.
  std::unique_ptr<tileq_matrix, decltype(&tileq_matrix_free)> matrix_{nullptr, tileq_matrix_free};
  std::vector<uint8_t> bytes_;  // Empty unless ggml needs them.
  std::mutex reading_;
  int64_t reads_ = 0;
};

using Contents = std::deque<Weights>;

Contents& contents_of(ggml_backend_buffer_t buffer) {
  return *static_cast<Contents*>(buffer->context);
}

const ggml_tensor* owner_of(const ggml_tensor& tensor) {
  return tensor.view_src == nullptr ? &tensor : tensor.view_src;
}

Weights& weights_of(const ggml_tensor& tensor) {
  return *static_cast<Weights*>(owner_of(tensor)->extra);
}

constexpr ggml_backend_buffer_i kBuffer{
    .free_buffer = [](ggml_backend_buffer_t buffer) { delete &contents_of(buffer); },
    // ggml only adds offsets to it, as it does for a GPU's memory.
    .get_base =
        [](ggml_backend_buffer_t) {
          return reinterpret_cast<void*>(kAlignment);  // NOLINT(performance-no-int-to-ptr)
        },
    .init_tensor =
        [](ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
          if (tensor->view_src == nullptr)
            tensor->extra = &contents_of(buffer).emplace_back(*tensor);
          return GGML_STATUS_SUCCESS;
        },
    .memset_tensor =
        [](ggml_backend_buffer_t, ggml_tensor* tensor, uint8_t value, size_t offset, size_t size) {
          weights_of(*tensor).write(std::vector(size, value).data(), tensor->view_offs + offset,
                                    size);
        },
    .set_tensor =
        [](ggml_backend_buffer_t, ggml_tensor* tensor, const void* data, size_t offset,
           size_t size) { weights_of(*tensor).write(data, tensor->view_offs + offset, size); },
    .get_tensor =
        [](ggml_backend_buffer_t, const ggml_tensor* tensor, void* data, size_t offset,
           size_t size) { weights_of(*tensor).read(data, tensor->view_offs + offset, size); },
    .clear =
        [](ggml_backend_buffer_t buffer, uint8_t value) {
          for (Weights& weights : contents_of(buffer)) {
            if (weights.whole_size() > 0)
              weights.write(std::vector(weights.whole_size(), value).data(), 0,
                            weights.whole_size());
          }
        },
    .reset = [](ggml_backend_buffer_t buffer) { contents_of(buffer).clear(); }};

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
  return ggml_backend_buffer_init(type, kBuffer, new Contents, size);
}

}  // namespace

ggml_backend_buffer_type_t panels_buffer_type(ggml_backend_dev_t device) {
  static ggml_backend_buffer_type type{
      .iface = {.get_name = [](ggml_backend_buffer_type_t) { return "tileq"; },
                .alloc_buffer = allocate,
                .get_alignment = [](ggml_backend_buffer_type_t) { return kAlignment; }},
      .device = device};
  return &type;
}

bool is_panels(ggml_backend_buffer_type_t type) { return type->iface.alloc_buffer == allocate; }

bool is_in_panels(const ggml_tensor& tensor) {
  const ggml_backend_buffer* buffer = owner_of(tensor)->buffer;
  return buffer != nullptr && is_panels(buffer->buft);
}

bool can_multiply(const ggml_tensor& weights) {
  if (!is_in_panels(weights) || weights.view_src != nullptr) return false;
  if (weights.extra != nullptr) return matrix_of(weights) != nullptr;
  return type_of(weights) && weights.ne[1] >= kLeastRows;
}

const tileq_matrix* matrix_of(const ggml_tensor& weights) {
  return weights.extra == nullptr ? nullptr : weights_of(weights).matrix();
}

}  // namespace tileq::plugin
