#include "pipeline/quantize/fit_keys.h"

namespace tileq {

bool takes_feedback(const Conversion& conversion, const WriteOptions& options) {
  if (!conversion.is_fitted()) return false;
  // What 8 bits would gain from a guess is not worth its time.
  return options.calibration != nullptr ||
         (options.implied != nullptr && options.implied->serves(conversion.source.name) &&
          conversion.type.format->coding.code_bits_per_weight() < 8);
}

FitKeys::FitKeys(const ModelData& source, const WriteOptions& options)
    : options_(options),
      own_hashes_(source, options.threads),
      hashes_(options.hashes != nullptr ? *options.hashes : own_hashes_) {}

void FitKeys::share(Ranks& ranks) {
  if (ranks.count() == 1) return;
  ranks.check_same(
      options_.circumstances,
      "their version of tileq or, for calibration, their instruction set, which TILEQ_ISA sets");
  hashes_.share(ranks);
  if (options_.calibration != nullptr || options_.implied != nullptr)
    ranks.check_same(feedback_inputs(), "their model, their imatrix or their text");
}

uint64_t FitKeys::of(const Quantization& quantization, size_t index) {
  const Conversion& conversion = quantization.conversions()[index];
  Hasher hasher;
  hasher.add(concat(options_.circumstances, ' ', hashes_.tensor(index), ' ',
                    conversion.type.format->name));
  if (conversion.is_fitted()) {
    hasher.add(concat(' ', quantization.options().effort, ' ',
                      takes_feedback(conversion, options_) ? feedback_inputs() : ""));
    hasher.add(conversion.guidance.importance);
  }
  return hasher.hash();
}

std::vector<uint64_t> FitKeys::of(const Quantization& quantization) {
  std::vector<uint64_t> keys(quantization.conversions().size());
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = of(quantization, i);
  return keys;
}

// Feedback comes from the unquantized model, so it does not depend on any other tensor's type.
std::string FitKeys::feedback_inputs() {
  if (!feedback_inputs_.empty()) return feedback_inputs_;
  const Calibration* calibration = options_.calibration;
  return feedback_inputs_ = calibration == nullptr
                                ? concat(hashes_.whole(), ' ', options_.implied->hash())
                                : concat(hashes_.whole(), ' ', hash_of(calibration->text), ' ',
                                         calibration->text.context);
}

}  // namespace tileq
