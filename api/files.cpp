#include <list>
#include <mutex>

#include "api/boundary.h"
#include "api/files.h"
#include "base/os/os.h"
#include "ggml/checksums.h"
#include "ggml/gguf.h"

using namespace tileq;
using namespace tileq::api;

namespace {

// A value as C sees it, and the memory that it points to.
class ValueView {
 public:
  explicit ValueView(const Value& value) : root_(add(value)) {}
  ValueView(const ValueView&) = delete;
  ValueView& operator=(const ValueView&) = delete;

  const tileq_value& root() const { return root_; }

 private:
  // Aligned for any number, and followed by a zero.
  const void* keep(std::string_view bytes) {
    std::vector<uint64_t>& words = bytes_.emplace_back(bytes.size() / sizeof(uint64_t) + 1);
    return std::memcpy(words.data(), bytes.data(), bytes.size());
  }

  tileq_value add(const Value& value) {
    const auto kind = static_cast<int32_t>(value.type());
    if (is_packed(value.type())) return {kind, kind, 1, keep(value.packed())};
    if (value.type() == ValueType::kString)
      return {kind, kind, std::ssize(value.as_text()), keep(value.as_text())};
    const auto element_kind = static_cast<int32_t>(value.element_type());
    const int64_t count = value.element_count();
    if (is_packed(value.element_type())) return {kind, element_kind, count, keep(value.packed())};
    std::vector<tileq_value>& list = lists_.emplace_back();
    for (const Value& element : value.elements(count)) list.push_back(add(element));
    return {kind, element_kind, count, list.data()};
  }

  std::vector<std::vector<uint64_t>> bytes_;
  std::list<std::vector<tileq_value>> lists_;
  tileq_value root_;
};

ValueType type_of(int32_t kind) {
  if (kind < TILEQ_U8 || kind > TILEQ_F64) fail("the kind of value ", kind, " is unknown");
  return static_cast<ValueType>(kind);
}

// GGUF allows only 0 and 1.
Value with_valid_bools(Value value, ValueType type) {
  for (const char byte : type == ValueType::kBool ? value.packed() : std::string_view()) {
    if (byte != 0 && byte != 1) fail("a bool must be 0 or 1, not ", +static_cast<uint8_t>(byte));
  }
  return value;
}

Value value_of(const tileq_value& value, int depth) {
  const ValueType type = type_of(value.kind);
  if (is_packed(type))
    return with_valid_bools(Value::number(type, given(value.data, "data")), type);
  if (value.count < 0) fail("its count is ", value.count);
  const void* data = value.count == 0 ? "" : given(value.data, "data");
  if (type == ValueType::kString)
    return Value::text({static_cast<const char*>(data), static_cast<size_t>(value.count)});
  if (depth == kMaxNesting) fail("arrays are nested more than ", kMaxNesting, " deep");
  const ValueType element = type_of(value.element_kind);
  if (is_packed(element))
    return with_valid_bools(Value::numbers(element, data, value.count), element);
  std::vector<Value> elements;
  for (int64_t i = 0; i < value.count; ++i)
    elements.push_back(value_of(static_cast<const tileq_value*>(data)[i], depth + 1));
  return Value::array(element, elements);
}

Value settable(const std::string& key, const tileq_value& view) {
  Value value = value_of(view, 0);
  // A file that llama-gguf-split has merged keeps a count of 0.
  if (key.starts_with(kColumnOrderPrefix) || (key == kShardCountKey && value.as_integer() != 0))
    fail("it describes a file's layout, so only tileq sets it");
  return value;
}

// One that a file can hold.
std::string valid_name(const char* name, const char* owner) {
  std::string result = given(name, "name");
  if (result.empty()) fail("a ", owner, " has an empty name");
  if (std::ssize(result) > kMaxNameBytes)
    fail("a ", owner, "'s name has ", result.size(), " bytes, above the limit of ", kMaxNameBytes);
  return result;
}

std::filesystem::path valid_path(const char* path) {
  if (*given(path, "path") == 0) fail("the path is empty");
  return os::from_utf8(path);
}

// C would see it cut short, and a copy made through the API would lose or rename things.
void refuse_zero_byte(const std::string& name) {
  if (const size_t zero = name.find('\0'); zero != std::string::npos)
    fail("a name has a zero byte after '", name.substr(0, zero), "'");
}

}  // namespace

struct tileq_file {  // NOLINT(readability-identifier-naming)
  ModelData model;
  mutable std::mutex mutex;
  mutable std::map<std::string, ValueView> views;  // Of the keys that have been asked for.
  mutable std::map<std::string, std::vector<int32_t>> orders;

  // Those of a stack that has one for each matrix, as C sees them.
  const int32_t* marked_order(const Tensor& stack) const {
    const std::lock_guard lock(mutex);
    std::vector<int32_t>& order = orders.try_emplace(stack.name).first->second;
    if (order.empty()) {
      std::vector<int32_t> marked(1 + stack.column_order.size(), TILEQ_ORDER_FOR_EACH);
      std::ranges::copy(stack.column_order, marked.begin() + 1);
      order = std::move(marked);
    }
    return order.data();
  }
};

const ModelData& api::data_of(const tileq_file* file) { return given(file, "file")->model; }

tileq_status tileq_file_open(const char* path, tileq_file** file) {
  return created(file, [&] {
    auto result = std::make_unique<tileq_file>();
    result->model = read_gguf(valid_path(path));
    concerning(path, [&] {
      for (const auto& entry : result->model.metadata.entries()) refuse_zero_byte(entry.first);
      for (const Tensor& tensor : result->model.tensors()) refuse_zero_byte(tensor.name);
    });
    result->model.files.clear();  // A mapping outlasts a rename over its file.
    return result;
  });
}

tileq_status tileq_file_create(tileq_file** file) {
  return created(file, [] { return std::make_unique<tileq_file>(); });
}

void tileq_file_free(tileq_file* file) { delete file; }

const char* tileq_file_key_name(const tileq_file* file, int64_t index) {
  if (file == nullptr || index < 0 || index >= std::ssize(file->model.metadata.entries()))
    return nullptr;
  return file->model.metadata.entries()[index].first.c_str();
}

tileq_status tileq_file_key(const tileq_file* file, const char* name, tileq_value* value) {
  return guarded([&] {
    const Value* found = given(file, "file")->model.metadata.find(given(name, "name"));
    if (found == nullptr) fail("the key ", name, " is missing");
    const std::lock_guard lock(file->mutex);
    *given(value, "value") = file->views.try_emplace(name, *found).first->second.root();
  });
}

tileq_status tileq_file_set_key(tileq_file* file, const char* name, const tileq_value* value) {
  return guarded([&] {
    Metadata& metadata = given(file, "file")->model.metadata;
    const std::string key = valid_name(name, "key");
    if (value == nullptr) {
      metadata.erase(key);
    } else {
      Metadata alone;
      alone.set(key, concerning("key " + key, [&] { return settable(key, *value); }));
      gguf_alignment(alone);  // Refuses a bad one, if that is the key.
      metadata.set(key, *alone.find(key));
    }
    file->views.erase(key);
  });
}

const char* tileq_file_tensor_name(const tileq_file* file, int64_t index) {
  if (file == nullptr || index < 0 || index >= std::ssize(file->model.tensors())) return nullptr;
  return file->model.tensors()[index].name.c_str();
}

tileq_status tileq_file_tensor(const tileq_file* file, const char* name, tileq_tensor* tensor) {
  return guarded([&] {
    const Tensor& found = given(file, "file")->model.tensor(given(name, "name"));
    *given(tensor, "tensor") = view_of(found);
    if (found.column_orders() > 1) tensor->column_order = file->marked_order(found);
  });
}

tileq_status tileq_file_add_tensor(tileq_file* file, const tileq_tensor* tensor) {
  return guarded([&] {
    valid_name(given(tensor, "tensor")->name, "tensor");
    given(file, "file")->model.add(tensor_of(tensor));
  });
}

tileq_status tileq_file_verify(const tileq_file* file) {
  return guarded([&] {
    const Verification result = verify_tensors(given(file, "file")->model);
    if (!result.problems.empty()) fail(result.problems[0]);
  });
}

tileq_status tileq_file_write(const tileq_file* file, const char* path) {
  return guarded([&] {
    const std::filesystem::path output = valid_path(path);
    if (names_a_shard(output))
      fail(path, ": a whole model under a shard's name would break its set; choose another name");
    const ModelData& model = given(file, "file")->model;
    const auto check_sources = [&] {
      for (const Tensor& tensor : model.tensors())
        MappedFile::check_unchanged_at(tensor.in_place());
    };
    check_sources();
    write_gguf(model, output, 1, [&, all = model.weights()](int64_t done) {
      if (done == all) check_sources();
    });
  });
}
