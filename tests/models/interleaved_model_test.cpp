#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/emulator/emulator.h"
#include "ggml/bundles.h"
#include "models/random_weights.h"
#include "quants/interleaved.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("repack");

// The matrices take the types in turn. The embeddings do too, though no quantizer writes them so.
void check_same_logits(const std::vector<std::string>& types) {
  const ModelData source = small_llama();
  ModelData plain;
  ModelData mixed;
  plain.metadata = mixed.metadata = source.metadata;
  size_t turn = 0;
  for (const Tensor& tensor : source.tensors()) {
    const bool is_matrix = tensor.rows() > 1;
    const Format& format = is_matrix ? format_named(types[turn++ % types.size()]) : *tensor.format;
    plain.add(is_matrix ? encoded_by_sampling(tensor, plain_rows(format), 1) : tensor);
    mixed.add(interleaved(plain.tensors().back(), format));
  }
  const std::vector<int32_t> tokens = {3, 299, 150, 7, 41};
  for (const auto& backend : {cpu::make_backend({}), cuda::make_backend(cuda::emulator::open())})
    CHECK((logits_of(mixed, *backend, tokens, 2, 5) == logits_of(plain, *backend, tokens, 2, 5)));
}

TEST_CASE("a model has the same logits with interleaved rows") {
  check_same_logits({"IQ4_K_R4", "Q8_0_R8", "IQ5_KS_R4"});
}

TEST_CASE("and so it has in the formats without a plain twin") {
  check_same_logits({"IQ1_S_R4", "IQ1_M_R4"});
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
