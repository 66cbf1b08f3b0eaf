#include "models/checkpoint/weights.h"

#include <algorithm>
#include <cstring>

#include "models/checkpoint/expert_gates.h"
#include "models/checkpoint/experts.h"
#include "models/checkpoint/quantized/quantized.h"
#include "models/model_graph.h"
#include "models/text/text.h"
#include "quants/foreign.h"

namespace tileq {
namespace {

using PlacedTensors = std::map<Place, Tensor>;
using Names = std::vector<std::string>;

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

// No engine computes with F64.
Tensor narrowed(const Tensor& doubles) {
  return {doubles.name, &format_named("F32"), doubles.shape,
          [doubles](int64_t first, int64_t count, uint8_t* out) {
            const auto stored = doubles.read(first, count);
            for (size_t i = 0; i < stored.size() / sizeof(double); ++i) {
              double exact = 0;
              std::memcpy(&exact, &stored[i * sizeof exact], sizeof exact);
              const auto rounded = static_cast<float>(exact);
              std::memcpy(out + i * sizeof rounded, &rounded, sizeof rounded);
            }
          }};
}

// An expert with a module of its own is stored as any other matrix is.
bool is_stored_transposed(const Place& place, const StoredTensor& stored) {
  return place.module.transposed && (place.expert < 0 || stored.is_cut);
}

Tensor import_tensor(const Place& place, StoredTensor stored) {
  // A convolution of each channel on its own has an axis of one input.
  if (stored.shape.size() == 3 && stored.shape[1] == 1)
    stored.shape.erase(stored.shape.begin() + 1);
  const bool is_double = stored.dtype == "F64";
  const Format* format = is_double ? find_foreign_format(stored.dtype) : find_format(stored.dtype);
  // FP8 that no module took has lost its scales.
  if (format == nullptr || (format->is_quantized() && !is_double)) {
    fail("its type is ", stored.dtype, ", but tileq reads F64, F32, F16 and BF16");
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

  if (is_stored_transposed(place, stored) && !is_vector) {
    tensor.shape = stored.shape;
    tensor.read_rows = transposed_reader(stored, format->block_bytes);
  }
  tensor = place.reshaped(is_double ? narrowed(tensor) : tensor);
  // Other engines add and multiply by vectors only as F32.
  return is_vector ? tensor_in_memory(tensor.name, {tensor.rows()}, tensor.decode(0, tensor.rows()))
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

bool is_zero(const Tensor& vector) {
  return std::ranges::all_of(vector.decode(0, 1), [](float value) { return value == 0; });
}

void add_tensor(const Place& place, Tensor tensor, PlacedTensors& tensors) {
  tensor.name = place.name();
  if (!tensors.emplace(place, std::move(tensor)).second) fail("it occurs under two names");
}

PlacedTensors place_quantized(const std::map<std::string, Tensor>& quantized, const Places& places,
                              Names& left_out) {
  PlacedTensors tensors;
  for (const auto& entry : quantized) {
    concerning("tensor " + entry.first, [&] {
      const std::vector<Place> found = places.of(entry.first);
      if (found.empty()) left_out.push_back(entry.first);
      for (const Place& place : found) add_tensor(place, place.reshaped(entry.second), tensors);
    });
  }
  return tensors;
}

PlacedTensors place_tensors(const Safetensors& source,
                            const std::map<std::string, Tensor>& quantized, const Config& config,
                            const Places& places, Names& left_out) {
  PlacedTensors tensors = place_quantized(quantized, places, left_out);
  for (const auto& entry : source.tensors) {
    const std::string& name = entry.first;
    concerning("tensor " + name, [&] {
      const std::vector<Place> found = places.of(name);
      const bool is_wanted =
          !found.empty() && (!found[0].is_bias || config.biased.contains(found[0].module.gguf));
      const bool is_of_quantized = quantized.contains(name.substr(0, name.rfind('.')) + ".weight");
      if (!is_wanted && !is_of_quantized) return left_out.push_back(name);
      if (found.empty()) fail("it is a part of a quantized module that tileq does not know");
      for (const Place& place : found) {
        Tensor tensor = import_tensor(place, entry.second);
        // AutoGPTQ gives every quantized module a bias, and adds it whatever the config says.
        if (is_wanted || !is_zero(tensor)) add_tensor(place, std::move(tensor), tensors);
      }
    });
  }
  return tensors;
}

// transformers starts a bias at zero, which needs a tensor only where the graph insists on one.
// Returns the names of those that are missing.
Names settle_missing_biases(const Config& config, const Metadata& keys, PlacedTensors& tensors) {
  Names missing;
  std::optional<ModelData> needed;
  for (const auto& [place, tensor] : tensors) {
    Place bias = place;
    bias.is_bias = true;
    if (!config.biased.contains(place.module.gguf) || tensors.contains(bias)) continue;
    missing.push_back(bias.name());
    if (!needed) needed = needed_tensors(keys, 1);
    if (needed->find(bias.name()) == nullptr) continue;
    const int64_t length = tensor.shape.back();
    tensors.emplace(bias, tensor_in_memory(bias.name(), {length}, std::vector<float>(length)));
  }
  return missing;
}

// Drops those of zeros, and returns the names of the rest.
Names settle_biases_that_engines_refuse(const Architecture& architecture, PlacedTensors& tensors) {
  Names kept;
  for (auto entry = tensors.begin(); entry != tensors.end();) {
    const auto& [place, tensor] = *entry;
    const bool is_refused = place.is_bias && architecture.engines_refuse(tensor.name);
    if (is_refused && is_zero(tensor)) {
      entry = tensors.erase(entry);
      continue;
    }
    if (is_refused) kept.push_back(tensor.name);
    ++entry;
  }
  return kept;
}

// Tied matrices may be saved under either name, or under both.
void tie_embeddings(bool tied, PlacedTensors& tensors) {
  const auto named = [&](std::string_view name) {
    return std::ranges::find_if(tensors,
                                [&](const auto& each) { return each.second.name == name; });
  };
  const auto embeddings = named("token_embd.weight");
  const auto output = named("output.weight");
  if (output == tensors.end()) {
    if (!tied) fail("lm_head.weight is missing, and tie_word_embeddings is not set");
  } else if (tied && embeddings == tensors.end()) {
    auto moved = tensors.extract(output);
    moved.key() = {.layer = Place::kBeforeLayers, .module = {"", "token_embd"}};
    moved.mapped().name = moved.key().name();
    tensors.insert(std::move(moved));
  } else if (tied && same_bytes(output->second, embeddings->second)) {
    tensors.erase(output);  // Like transformers, keep one that differs, whatever the config says.
  }
}

// Older versions of transformers listed a tied head, and constants, without saving them.
void refuse_absent(const Safetensors& source, const Places& places) {
  for (const auto& [name, shard] : source.absent) {
    if (places.is_in_a_layer(name) && !places.ignores(name)) {
      fail(shard, ": tensor ", name, " is missing, though the index lists it");
    }
  }
}

// The graph does not take these layers, so nothing else would miss their tensors. Each is like the
// last that is run. Of its own, only those that join its two inputs have no stand-in in the model.
Names missing_from_prediction_layers(const Hyperparameters& shape, const ModelData& model) {
  Names needed = {"nextn.eh_proj.weight", "nextn.enorm.weight", "nextn.hnorm.weight"};
  const std::string last = concat("blk.", shape.layers - 1, '.');
  for (const Tensor& tensor : model.tensors()) {
    if (tensor.name.starts_with(last)) needed.push_back(tensor.name.substr(last.size()));
  }
  Names missing;
  for (int64_t i = 0; i < shape.prediction_layers; ++i) {
    for (const std::string& stem : needed) {
      const std::string name = concat("blk.", shape.layers + i, '.', stem);
      if (model.find(name) == nullptr) missing.push_back(name);
    }
  }
  return missing;
}

}  // namespace

void import_weights(Safetensors source, const Config& config,
                    const QuantizationConfig& quantization, ModelData& model) {
  const Places places(model.metadata);
  refuse_absent(source, places);
  std::erase_if(source.tensors, [&](const auto& entry) { return places.ignores(entry.first); });
  drop_activation_scales(quantization, source.tensors);
  if (config.shape.experts > 0) split_fused_experts(source.tensors, config.shape.experts);
  const auto is_transposed = [&](const std::string& name) {
    const std::vector<Place> found = places.of(name);
    const auto stored = source.tensors.find(name);
    return !found.empty() && stored != source.tensors.end() &&
           is_stored_transposed(found[0], stored->second);
  };
  const auto quantized =
      take_quantized(quantization, is_transposed, source.tensors, model.warnings);
  Names left_out;
  PlacedTensors tensors = place_tensors(source, quantized, config, places, left_out);
  const Names zeroed = settle_missing_biases(config, model.metadata, tensors);
  const Names refused = settle_biases_that_engines_refuse(*config.shape.architecture, tensors);
  stack_experts(tensors, config.shape.experts, model.warnings);
  try {
    if (config.shape.architecture->fuses_expert_gates()) fuse_expert_gates(tensors);
    tie_embeddings(config.tied_embeddings, tensors);
    for (const auto& [name, divisors] : config.rope_divisors) {
      model.add(tensor_in_memory(name, {std::ssize(divisors)}, divisors));
    }
    for (auto& entry : tensors) model.add(std::move(entry.second));
    check_tensors(model);
  } catch (const Error& error) {
    if (left_out.empty()) throw;
    // What is missing may be there under a name that we do not know.
    fail(error.what(), "; its config has no place for ", first_and_more(left_out));
  }

  const auto warn = [&](const Names& names, const char* doubt) {
    if (!names.empty()) model.warnings.push_back(concat(first_and_more(names), ": ", doubt));
  };
  warn(left_out, "left out, since the model that config.json describes has no such tensor");
  warn(zeroed, "config.json calls for a bias that the checkpoint lacks, so it is zero");
  warn(refused, "llama.cpp cannot load a model of this architecture with such a bias");
  warn(missing_from_prediction_layers(config.shape, model),
       "missing from the prediction layer, so other engines may refuse the file");
  warn(source.misplaced, "not where the index says, so the shards may be of another revision");

  const Tensor& embeddings = model.tensor("token_embd.weight");
  model.metadata.set(config.shape.key("vocab_size"), Value::u32(embeddings.rows()));
  const Format& usual = quantized.empty() ? *embeddings.format : *quantized.begin()->second.format;
  // No other engine reads grouped types, or has a number for them.
  if (!usual.is_grouped()) model.metadata.set("general.file_type", Value::u32(usual.file_type));
}

}  // namespace tileq
