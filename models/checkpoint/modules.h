// The terms in which an architecture says how a checkpoint's tensors become GGUF's.
#pragma once

#include <functional>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "ggml/tensor.h"
#include "models/hyperparameters.h"

namespace tileq {

// It gets a module's weight, which may be quantized, and then its bias. A vector comes as one
// column, so that its values move as its matrix's rows do.
using Reshape = Tensor (*)(const Tensor& tensor, const Layer& layer);

// For writing one: `rows` rows, of which row r is the matrix's row source_of(r).
Tensor with_rows(const Tensor& matrix, int64_t rows, std::function<int64_t(int64_t row)> source_of);

Tensor first_half(const Tensor& tensor, const Layer& layer);
Tensor second_half(const Tensor& tensor, const Layer& layer);
// For checkpoints that hold each gain of a norm less one.
Tensor plus_one(const Tensor& gains, const Layer& layer);
// Makes rows i and i + half of each head its rows 2i and 2i + 1, for RoPE on adjacent pairs.
Tensor with_paired_rows(const Tensor& tensor, const Layer& layer);
// For what other engines read only as F32. Quantized weights stay as they are.
Tensor widened(const Tensor& tensor, const Layer& layer);

// Several sources for one GGUF name are spellings, of which a checkpoint has one. One source for
// several GGUF names yields them all, each through its own `reshape`.
struct Module {
  std::string_view source;  // Without ".weight" or ".bias". A '#' stands for an expert's number.
  std::string_view gguf;
  Reshape reshape = nullptr;
  bool transposed = false;  // Floats are stored inputs by outputs, as in Conv1D.
  bool is_parameter = false;
};
using Modules = std::vector<Module>;

// A tensor that is no weight or bias of a module, so that both names are whole.
inline Module parameter(std::string_view source, std::string_view gguf, Reshape reshape = nullptr) {
  return {.source = source, .gguf = gguf, .reshape = reshape, .is_parameter = true};
}

Modules joined(std::initializer_list<Modules> parts);

// The usual names. The norm before attention, Q, K and V, whatever `between` has, and the output.
Modules attention_modules(const Modules& between = {}, Reshape queries_and_keys = nullptr);
Modules head_norm_modules(Reshape reshape = nullptr);
// The norm before it, and its matrices or its router and experts, shared ones too.
Modules feed_forward_modules(const Layer& layer, std::string_view norm = "ffn_norm");
// Those matrices alone.
Modules gated_modules();

// All that does not depend on the layer.
struct TensorNames {
  // The first that starts a name is dropped. Most are those of a text model beside a vision tower.
  std::vector<std::string_view> roots = {"language_model.model.", "language_model.",
                                         "model.language_model.", "model.text_model.", "model."};
  std::string_view layers = "layers.";  // The layer's number follows.
  Modules before_layers = {{"embed_tokens", "token_embd"}};
  Modules after_layers = {{"norm", "output_norm"}, {"lm_head", "output"}};
  // What a prediction layer has besides a layer's modules. If there are none, it is left out.
  Modules prediction{};
  // A name with one of these in it is left out without a warning. Old checkpoints saved constants.
  std::vector<std::string_view> ignored = {"rotary_emb.inv_freq"};
};

}  // namespace tileq
