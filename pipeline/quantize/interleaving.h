// Which tensors take an interleaved type, and --repack, which moves them between the two layouts.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ggml/model_data.h"
#include "pipeline/monitor.h"
#include "pipeline/quantize/rules.h"

namespace tileq {

// Why ik_llama.cpp could not run the tensor in this format, whose blocks its rows do fit. Empty if
// it could, or if the format is not interleaved.
std::string obstacle_to_interleaving(const Format& format, const Tensor& tensor);

// The interleaved twin, if there is one and nothing stands against it. Otherwise `plain`.
const Format& interleaved_if_possible(const Format& plain, const Tensor& tensor);

class Repacker {
 public:
  // `type` may be empty. It only says which way to go. Each of `patterns` is a comma list, and
  // without any, all tensors are taken. Refuses an unknown type or a bad pattern.
  Repacker(const std::string& type, const std::vector<std::string>& patterns);

  // The new types of the tensors that change.
  std::map<std::string, const Format*> choose(const ModelData& source, Monitor& monitor) const;

 private:
  enum class Named { kNothing, kPlain, kInterleaved };

  Named named_ = Named::kNothing;
  std::vector<Rule> patterns_;
};

// Makes general.file_type say whether a repacked model is interleaved.
void relabel_repacked(const ModelData& model, Metadata& metadata);

// Q4_K_S and Q4_K_M, say, have one interleaved file type. This key keeps the one to go back to.
inline constexpr const char* kPlainFileTypeKey = "tileq.plain_file_type";

}  // namespace tileq
