// An importance matrix: for each weight matrix, the mean square of each of its inputs.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "ggml/model_data.h"
#include "pipeline/calibrate/coverage.h"

namespace tileq {

struct Imatrix {
  struct Entry {
    std::vector<double> sums;    // Of squares, for each column of each matrix in the tensor.
    std::vector<double> counts;  // Of tokens, for each equal part of the sums.

    // Ones, for a part that saw no token.
    std::vector<float> means() const;
  };

  std::map<std::string, Entry> entries;
  std::vector<std::string> datasets;
  int64_t chunks = 0;
  int64_t chunk_size = 512;
  // If not, some of it is from the legacy form, which tells only whether an expert saw any token.
  bool counts_experts = true;

  // Weighs each side by its tokens. Refuses entries of one name and different sizes.
  void merge(const Imatrix& other);

  // For each column of each matrix in the tensor, from its own entry or from one with the same
  // inputs. Empty if there is none. Refuses one of the wrong size, though an entry for each head
  // serves a matrix of all heads, and the other way round.
  std::vector<float> importance(const Tensor& tensor) const;

  Coverage coverage() const;
};

enum class ImatrixForm { kLegacy, kGguf };

// Of either form. Refuses values that are negative or not finite.
Imatrix read_imatrix(const std::filesystem::path& path);
void write_imatrix(const Imatrix& imatrix, const std::filesystem::path& path, ImatrixForm form,
                   std::span<const std::filesystem::path> inputs = {});

}  // namespace tileq
