#include "pipeline/hub.h"

#include <filesystem>
#include <regex>

#include "base/letters.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/json_file.h"
#include "models/checkpoint/without_weights.h"
#include "pipeline/python/sources.h"
#include "pipeline/python/worker.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kScheme = "hf://";

// A broken link counts, and so does a path that we may not look at.
bool is_there(const fs::path& path) {
  std::error_code error;
  return fs::symlink_status(path, error).type() != fs::file_type::not_found;
}

// By its spelling alone.
std::optional<HubName> parse(const std::string& model) {
  constexpr size_t kLongest = 400;
  const std::regex form(R"((hf://)?((?:\w[\w.-]*/)?\w[\w.-]*)(?:@([\w./-]+))?(?::([\w./-]+))?)");
  std::smatch parts;
  if (model.size() > kLongest || !std::regex_match(model, parts, form)) return {};
  const fs::path repository = parts[2].str();
  const bool is_file = is_listed(".gguf .safetensors .bin .json .dat .txt",
                                 to_lower(repository.extension().string()));
  if (!parts[1].matched && (!repository.has_parent_path() || is_file)) return {};
  return HubName{parts[2], parts[3], parts[4]};
}

class Download {
 public:
  Download(const std::string& model, HubName name, Monitor& monitor)
      : model_(model), name_(std::move(name)), monitor_(monitor), worker_(concerning(model, [] {
          return python::Worker({"there is no such file or folder, and looking on the hub",
                                 "huggingface_hub",
                                 {{"hub", python::kHubSource}}});
        })) {}

  // A folder with its "tokenizer", its "settings", or then its "weights"; or else a GGUF file.
  std::string fetch(const std::string& want) {
    bool has_started = false;
    const auto on_progress = [&](const Json& notice) {
      const auto total = notice.at("total").get<int64_t>();
      if (!std::exchange(has_started, true))
        monitor_.log(concat("downloading ", size_text(total), " of ", name_.repository));
      monitor_.advance({Stage::kDownloading, notice.at("done").get<int64_t>(), total});
    };
    const Json request = {{"want", want},
                          {"repository", name_.repository},
                          {"revision", name_.revision},
                          {"choice", name_.choice}};
    const Json answer = concerning(model_, [&] { return worker_.ask(request, on_progress); });
    if (has_started) monitor_.finish(Stage::kDownloading);
    auto path = answer.at("path").get<std::string>();
    if (answer.at("is_listed") == false && (want != "settings" || !fs::is_directory(path)))
      monitor_.log(concat("taking ", model_, " from the cache, without the hub"));
    return path;
  }

 private:
  std::string model_;
  HubName name_;
  Monitor& monitor_;
  python::Worker worker_;
};

}  // namespace

std::string HubName::title() const {
  constexpr std::string_view kEnding = "-gguf";
  std::string name = fs::path(repository).filename();
  if (to_lower(name).ends_with(kEnding)) name.resize(name.size() - kEnding.size());
  return name;
}

std::optional<HubName> hub_name(const std::string& model) {
  if (is_there(model)) return {};
  if (!model.starts_with(kScheme) && is_there(model.substr(0, model.find('/')))) return {};
  return parse(model);
}

std::string locate_model(const std::string& model, Monitor& monitor) {
  const std::optional<HubName> name = hub_name(model);
  if (!name) {
    if (!is_there(model) && parse(model)) {
      fail(model,
           ": No such file or directory. Its first folder exists, so the hub was not asked; ",
           kScheme, model, " names the hub's model");
    }
    return model;
  }
  Download download(model, *name, monitor);
  std::string path = download.fetch("settings");
  if (!fs::is_directory(path)) return path;
  concerning(model, [&] { check_config(path); });
  return download.fetch("weights");
}

ModelData open_hub_tokenizer(const std::string& model, Monitor& monitor) {
  const std::optional<HubName> name = hub_name(model);
  if (!name) fail(model, " is not a name on the hub");
  const std::string path = Download(model, *name, monitor).fetch("tokenizer");
  ModelData data =
      fs::is_directory(path) ? open_tokenizer(path) : open_model(path, Need::kTokenizer);
  for (const std::string& warning : data.warnings) monitor.warn(warning);
  return data;
}

}  // namespace tileq
