#include "tools/checkpoint/checkpoint.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "ggml/gguf.h"
#include "tools/checkpoint/config.h"
#include "tools/checkpoint/experts.h"
#include "tools/checkpoint/fused_gates.h"
#include "tools/checkpoint/quantized.h"
#include "tools/checkpoint/safetensors.h"
#include "tools/checkpoint/vocabulary.h"
#include "tools/models/model_graph.h"
#include "tools/text/text.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

// Row r of the result is column r of what is stored.
Tensor::ReadRows transposed_reader(const StoredTensor& stored, int64_t element_bytes) {
  return [=](int64_t first, int64_t count, uint8_t* out) {
    const int64_t length = stored.shape[0];
    for (int64_t j = 0; j < length; ++j) {
      const uint8_t* from =
          stored.file->data() + stored.offset + (j * stored.shape[1] + first) * element_bytes;
      for (int64_t r = 0; r < count; ++r) {
        std::memcpy(out + (r * length + j) * element_bytes, from + r * element_bytes,
                    element_bytes);
      }
    }
    stored.file->release(stored.offset, stored.bytes);
  };
}

// Rows 2i and 2i + 1 of each head of the result are its rows i and i + half.
Tensor::ReadRows interleaving_reader(const Tensor& tensor, int64_t head_size) {
  if (head_size % 2 != 0 || tensor.rows() % head_size != 0) {
    fail("its ", tensor.rows(), " rows are not whole heads of ", head_size, " in pairs");
  }
  return [=, stride = tensor.row_bytes()](int64_t first, int64_t count, uint8_t* out) {
    const int64_t start = first / head_size * head_size;
    const auto heads = tensor.read(start, round_up(first + count, head_size) - start);
    for (int64_t r = first; r < first + count; ++r) {
      const int64_t within = r % head_size;
      const int64_t source = r - within - start + within / 2 + within % 2 * head_size / 2;
      std::memcpy(out + (r - first) * stride, &heads[source * stride], stride);
    }
  };
}

Tensor widened(const Tensor& tensor, std::vector<int64_t> shape) {
  return tensor_in_memory(tensor.name, std::move(shape), tensor.decode(0, tensor.rows()));
}

// Puts the rows of queries and keys in the order that the architecture's RoPE takes.
Tensor with_paired_rows(Tensor tensor, const Place& place, const Hyperparameters& shape) {
  if (shape.architecture->positions == Architecture::Positions::kRopeAdjacent &&
      (place.module->gguf == "attn_q" || place.module->gguf == "attn_k")) {
    tensor.read_rows = interleaving_reader(tensor, shape.head_size);
  }
  return tensor;
}

// AutoGPTQ gives every quantized module a bias, which other engines would refuse.
bool is_spurious_bias(const Tensor& bias, const Place& place, const Architecture& architecture) {
  const std::string_view module = place.module->gguf;
  const bool is_qkv = module == "attn_q" || module == "attn_k" || module == "attn_v";
  const bool is_needed = architecture.layer_norm || (architecture.needs_qkv_bias && is_qkv);
  return !is_needed &&
         std::ranges::all_of(bias.decode(0, 1), [](float value) { return value == 0; });
}

Tensor import_tensor(const Place& place, const StoredTensor& stored, const Hyperparameters& shape) {
  const Format* format = find_format(stored.dtype);
  if (format == nullptr || format->is_coded()) {
    fail("its type is ", stored.dtype, ", but tileq reads F32, F16 and BF16");
  }
  if (stored.shape.empty() || stored.shape.size() > 2) {
    fail("its rank is ", stored.shape.size(), ", not 1 or 2");
  }
  // For now a vector is a column, so that its values move as its matrix's rows do.
  const bool is_vector = stored.shape.size() == 1;
  Tensor tensor{place.name(), format, {is_vector ? 1 : stored.shape[1], stored.shape[0]}, {}};
  check_shape(tensor);
  if (tensor.bytes() != stored.bytes) {
    fail("it has ", stored.bytes, " bytes, but its shape needs ", tensor.bytes());
  }
  tensor.read_rows = [stored, stride = tensor.row_bytes()](int64_t first, int64_t count,
                                                           uint8_t* out) {
    stored.file->take(stored.offset + first * stride, count * stride, out);
  };

  const std::string_view module = place.module->gguf;
  if (place.module->transposed && !is_vector) {
    tensor.shape = stored.shape;
    tensor.read_rows = transposed_reader(stored, format->block_bytes);
  }
  tensor = with_paired_rows(std::move(tensor), place, shape);
  // Other engines add and multiply by these only as F32.
  if (is_vector) return widened(tensor, stored.shape);
  return module == "position_embd" || module == "ffn_gate_inp" ? widened(tensor, tensor.shape)
                                                               : tensor;
}

bool same_bytes(const Tensor& a, const Tensor& b) {
  if (a.format != b.format || a.shape != b.shape) return false;
  for (int64_t first = 0; first < a.rows(); first += a.rows_per_piece()) {
    const int64_t count = std::min(a.rows_per_piece(), a.rows() - first);
    if (a.read(first, count) != b.read(first, count)) return false;
  }
  return true;
}

std::map<Place, Tensor> place_tensors(const Safetensors& source,
                                      const std::map<std::string, Tensor>& quantized,
                                      const Hyperparameters& shape) {
  std::map<Place, Tensor> tensors;
  const auto add = [&](const Place& place, Tensor tensor) {
    tensor.name = place.name();
    if (!tensors.emplace(place, std::move(tensor)).second) fail("it occurs under two names");
  };
  for (const auto& entry : quantized) {
    concerning("tensor " + entry.first, [&] {
      const Place place = place_of(entry.first);
      add(place, with_paired_rows(entry.second, place, shape));
    });
  }
  for (const auto& entry : source.tensors) {
    if (is_derived(entry.first)) continue;
    concerning("tensor " + entry.first, [&] {
      const Place place = place_of(entry.first);
      Tensor tensor = import_tensor(place, entry.second, shape);
      const std::string stem = entry.first.substr(0, entry.first.rfind('.'));
      const bool may_be_spurious = place.is_bias && quantized.contains(stem + ".weight");
      if (!may_be_spurious || !is_spurious_bias(tensor, place, *shape.architecture)) {
        add(place, std::move(tensor));
      }
    });
  }
  return tensors;
}

void import_tensors(std::map<Place, Tensor> tensors, const Config& config, Need need,
                    ModelData& model) {
  for (const auto& [name, divisors] : config.rope_divisors) {
    model.add(tensor_in_memory(name, {std::ssize(divisors)}, divisors));
  }
  for (auto& entry : tensors) {
    // Like transformers, keep an output matrix that differs, whatever the config says.
    const bool is_tied = config.tied_embeddings && entry.second.name == "output.weight" &&
                         same_bytes(entry.second, model.tensor("token_embd.weight"));
    if (!is_tied) model.add(std::move(entry.second));
  }
  if (model.find("output.weight") != nullptr) return;

  if (!config.tied_embeddings) {
    fail("lm_head.weight is missing, and tie_word_embeddings is not set");
  }
  // ik_llama.cpp cannot tie GPT-2's.
  if (need == Need::kWholeFile && config.shape.architecture->name == "gpt2") {
    Tensor output = model.tensor("token_embd.weight");
    output.name = "output.weight";
    model.add(std::move(output));
  }
}

// In a Hugging Face cache, the folder is models--OWNER--NAME/snapshots/HASH.
std::string model_name(const fs::path& folder) {
  const fs::path whole = fs::canonical(folder);
  const std::string repository = whole.parent_path().parent_path().filename();
  return repository.starts_with("models--") ? repository.substr(repository.rfind("--") + 2)
                                            : whole.filename().string();
}

// Given models--OWNER--NAME itself, that is the snapshot of the main branch.
fs::path snapshot_in(const fs::path& folder) {
  const fs::path reference = folder / "refs" / "main";
  if (fs::exists(folder / "config.json") || !fs::exists(reference)) return folder;
  const std::string hash = read_text(reference);
  return folder / "snapshots" / hash.substr(0, hash.find_first_not_of("0123456789abcdef"));
}

ModelData import_checkpoint(const fs::path& folder, Need need) {
  const fs::path config_path = folder / "config.json";
  const Json json = read_json(config_path);
  const Config config = concerning_json(config_path, [&] { return parse_config(json); });
  const QuantizationConfig quantization = read_quantization_config(folder, json);
  Safetensors source = read_safetensors(folder);

  ModelData model;
  model.files = source.files;
  model.files.push_back(config_path);
  model.files.insert(model.files.end(), quantization.files.begin(), quantization.files.end());
  concerning(folder.string(), [&] {
    config.shape.write(model.metadata);
    model.metadata.set("general.name", Value::text(model_name(folder)));
    const auto quantized = take_quantized(quantization, source.tensors, model.warnings);
    split_fused_experts(source.tensors, config.shape.experts);
    auto tensors = place_tensors(source, quantized, config.shape);
    stack_experts(tensors, config.shape.experts, model.warnings);
    // No other engine reads grouped types, or has a number for them.
    import_tensors(std::move(tensors), config, quantized.empty() ? need : Need::kWeights, model);
    if (quantized.empty()) {
      model.metadata.set("general.file_type",
                         Value::u32(model.tensor("token_embd.weight").format->file_type));
    }
    build_model_graph(model);  // Checks the tensors against the config.
  });
  if (need == Need::kWholeFile && config.shape.architecture->fused_gate) model = fuse_gates(model);
  if (need >= Need::kTokenizer) import_vocabulary(folder, json, model);
  return model;
}

}  // namespace

ModelData open_model(const fs::path& path, Need need) {
  if (fs::is_directory(path)) return import_checkpoint(snapshot_in(path), need);
  if (path.extension() == ".safetensors") {
    fail(path.string(), ": name the folder that holds it and its config.json");
  }
  return read_gguf(path);
}

}  // namespace tileq
