// Models that are named as on Hugging Face's hub.
#pragma once

#include <optional>
#include <string>

#include "ggml/model_data.h"
#include "pipeline/monitor.h"

namespace tileq {

// [hf://]OWNER/NAME[@REVISION][:CHOICE]
struct HubName {
  std::string repository;
  std::string revision;  // Empty for the main branch.
  std::string choice;    // The end of a GGUF file's name, such as Q4_K_M.

  // NAME, without a last "-GGUF".
  std::string title() const;
};

// None for a path that exists, or that looks like a mistyped one: it has a model file's ending, or
// its first folder exists.
std::optional<HubName> hub_name(const std::string& model);

// The file or folder to open. For a name on the hub, that lies in the hub's cache, which gets the
// files that it lacks. A config that tileq would refuse is refused before the weights are fetched.
std::string locate_model(const std::string& model, Monitor& monitor);

// Keys that hold its tokenizer. A folder on the hub is fetched without its weights.
ModelData open_hub_tokenizer(const std::string& model, Monitor& monitor);

}  // namespace tileq
