#include "models/checkpoint/card/model_card.h"

#include <fmt/ranges.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>

#include "base/placeholder.h"
#include "models/checkpoint/card/model_id.h"
#include "models/text/text.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;
using Fields = std::initializer_list<const char*>;

constexpr size_t kMaxCardBytes = 1 << 20;
constexpr size_t kMaxSources = 1024;  // Each takes several keys.
constexpr std::string_view kHub = "https://huggingface.co/";

// What stands between two lines of "---" at the top.
std::string front_matter(std::string_view page) {
  if (page.starts_with("\xEF\xBB\xBF")) page.remove_prefix(3);
  // YAML forbids indenting with tabs, but cards do it.
  const std::string text =
      replace_all(replace_all(page.substr(0, kMaxCardBytes), "\r\n", "\n"), "\t", "  ");
  if (!text.starts_with("---\n")) return {};
  const size_t end = text.find("\n---", 3);
  if (end == std::string::npos && page.size() > kMaxCardBytes) {
    fail("its YAML is above the limit of ", kMaxCardBytes, " bytes");
  }
  return text.substr(0, end);
}

// The first value given for a key stays.
void offer(Metadata& keys, std::string_view name, const std::string& text) {
  const std::string key = concat("general.", name);
  if (!text.empty() && keys.find(key) == nullptr) keys.set(key, Value::text(text));
}

class CardReader {
 public:
  CardReader(const YAML::Node& card, int64_t weights) : card_(card), weights_(weights) {}

  Metadata read() && {
    for (const std::string name : {"name", "author", "version", "organization", "description",
                                   "finetune", "basename", "size_label"}) {
      copy(name, name);
      copy(name, "model_" + name);
    }
    for (const std::string name : {"url", "doi", "uuid", "repo_url"}) {
      copy("source." + name, name);
      copy("source." + name, "model_" + name);
    }
    copy("author", "model_creator");
    copy("basename", "model_type");
    offer(keys_, "license", fmt::format("{}", fmt::join(texts({"license"}), ",")));
    copy("license.name", "license_name");
    copy("license.link", "license_link");
    copy_sources("base_model", {"base_model", "base_models", "base_model_sources"});
    copy_sources("dataset", {"datasets", "dataset", "dataset_sources"});
    copy_list("general.tags", {"tags", "pipeline_tag"});
    copy_list("general.languages", {"languages", "language"});
    return std::move(keys_);
  }

 private:
  // Empty unless it is a scalar. An alias repeats a text for a few bytes, so the sum has a limit.
  std::string text(const YAML::Node& node) {
    if (!node || !node.IsScalar()) return {};
    bytes_ += node.Scalar().size();
    if (bytes_ > kMaxCardBytes) fail("its values are above the limit of ", kMaxCardBytes, " bytes");
    return printable(node.Scalar(), "\n\t");
  }

  // Each field holds one value or a list.
  std::vector<YAML::Node> values(Fields fields) const {
    std::vector<YAML::Node> all;
    for (const char* field : fields) {
      const YAML::Node node = card_[field];
      if (!node || node.IsNull()) continue;
      if (!node.IsSequence()) {
        all.push_back(node);
        continue;
      }
      for (const YAML::Node& element : node) all.push_back(element);
    }
    return all;
  }

  std::vector<std::string> texts(Fields fields) {
    std::vector<std::string> all;
    for (const YAML::Node& node : values(fields)) {
      if (node.IsScalar()) all.push_back(text(node));
    }
    return all;
  }

  void copy(const std::string& name, const std::string& field) {
    offer(keys_, name, text(card_[field]));
  }

  void copy_list(const std::string& key, Fields fields) {
    if (const auto all = texts(fields); !all.empty()) keys_.set(key, Value::array(all));
  }

  // `source` is OWNER/NAME, or an address.
  void describe_source(const std::string& prefix, std::string source) {
    if (source.find("://") != std::string::npos) {
      offer(keys_, prefix + "repo_url", source);
      if (!source.starts_with(kHub) || std::ranges::count(source, '/') != 4) return;
      source.erase(0, kHub.size());
    }
    const ModelId id = parse_model_id(source, weights_);
    offer(keys_, prefix + "name", title_of(id.name));
    offer(keys_, prefix + "version", id.version);
    offer(keys_, prefix + "organization", title_of(id.organization));
    if (!id.organization.empty()) offer(keys_, prefix + "repo_url", concat(kHub, source));
  }

  void copy_sources(std::string_view kind, Fields fields) {
    const std::vector<YAML::Node> sources = values(fields);
    if (sources.empty()) return;
    if (sources.size() > kMaxSources) fail("it lists over ", kMaxSources, " of ", kind);
    keys_.set(concat("general.", kind, ".count"), Value::u32(std::ssize(sources)));
    for (size_t i = 0; i < sources.size(); ++i) {
      const std::string prefix = concat(kind, '.', i, '.');
      if (!sources[i].IsMap()) {
        describe_source(prefix, text(sources[i]));
        continue;
      }
      for (const char* name : {"name", "author", "version", "organization", "description", "url",
                               "doi", "uuid", "repo_url"}) {
        offer(keys_, prefix + name, text(sources[i][name]));
      }
    }
  }

  const YAML::Node& card_;
  int64_t weights_;
  size_t bytes_ = 0;
  Metadata keys_;
};

Metadata read_card(const fs::path& path, int64_t weights) {
  if (!is_present(path)) return {};
  const MappedFile file(path);
  return concerning(path.string(), [&] {
    try {
      const YAML::Node card = YAML::Load(front_matter(file.text()));
      file.check_unchanged();
      return card.IsMap() ? CardReader(card, weights).read() : Metadata();
    } catch (const YAML::Exception& error) {
      fail(error.what());
    }
  });
}

}  // namespace

void import_model_card(const fs::path& folder, const Json& config, ModelData& model) {
  Metadata keys;
  try {
    keys = read_card(model.files.emplace_back(folder / "README.md"), model.weights());
  } catch (const Error& error) {
    model.warnings.push_back(concat(error.what(), "; its licence and tags are left out"));
  }
  std::vector<std::string> ids = {model.metadata.text("general.name")};
  // With more slashes, it is a path on the machine that saved the model.
  if (const Json& saved = member(config, "_name_or_path");
      saved.is_string() && std::ranges::count(saved.get<std::string>(), '/') <= 1) {
    ids.insert(ids.begin(), saved.get<std::string>());
  }
  for (const std::string& text : ids) {
    const ModelId id = parse_model_id(text, model.weights());
    offer(keys, "organization", title_of(id.organization));
    offer(keys, "basename", id.basename);
    offer(keys, "finetune", id.finetune);
    offer(keys, "version", id.version);
    offer(keys, "size_label", id.size_label);
  }
  offer(keys, "size_label", size_label_of(model));
  offer(keys, "type", "model");
  keys.set("general.quantization_version", Value::u32(2));
  for (const auto& [key, value] : keys.entries()) model.metadata.set(key, value);
}

}  // namespace tileq
