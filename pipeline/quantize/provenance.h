// How a file was made, as it records that in its tileq.quantize.* keys.
#pragma once

#include <optional>
#include <set>

#include "pipeline/evaluate/chunks.h"
#include "pipeline/quantize/quantize.h"

namespace tileq {

struct Provenance {
  std::string method;  // Such as "calibration, budget".
  int effort = 0;
  std::string recipe;  // The words of quantize that chose the types.
  const Chunks* calibration = nullptr;
};

// Of the token ids, so it does not depend on how the text was saved.
uint64_t hash_of(const Chunks& text);

// Replaces what the source says of itself, unless its weights stay as they are. It also leaves room
// for record_fit_keys, so that the size of the file is known.
void record_provenance(const Provenance& provenance, Quantization& quantization);

// A tensor's fit key is a hash of all that its bytes follow from. Each is stored mixed with the
// tensor's checksum, so that it no longer holds once the bytes are changed. Does nothing unless
// record_provenance left room.
void record_fit_keys(std::vector<uint64_t> keys, std::span<const uint64_t> checksums,
                     Metadata& metadata);

// Such as "tileq (calibration)". For another program's file, whatever its keys tell.
std::string maker_of(const Metadata& metadata);
// Empty if the file records none.
std::string recipe_of(const Metadata& metadata);

// A finished file whose tensors can be taken over.
class Donor {
 public:
  // Refuses a file that is damaged, or that has no fit keys.
  Donor(ModelData model, int threads);

  // Its tensor that was fitted as `planned` would be. Null if there is none.
  const Tensor* find(uint64_t fit_key, const Tensor& planned) const;
  // Whether it is all of `planned`, whose tensors have those fit keys.
  bool is(const ModelData& planned, const Shards& shards, std::span<const uint64_t> keys) const;

 private:
  ModelData model_;
  std::set<uint64_t> fit_keys_;
};

}  // namespace tileq
