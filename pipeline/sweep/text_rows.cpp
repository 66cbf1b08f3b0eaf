#include "pipeline/sweep/text_rows.h"

namespace tileq {

std::string TextRows::name_of(NodeId id, int64_t batch, int64_t group) const {
  if (original_ != nullptr && !own_.contains(id)) return original_->name_of(id, batch, group);
  return concat(start_, id, '.', batch, '.', group);
}

void TextRows::put(NodeId id, int64_t batch, std::span<const float> values, int64_t group) {
  own_.insert(id);
  folder_->put(name_of(id, batch, group), bytes_of(values));
}

std::vector<float> TextRows::get(NodeId id, int64_t batch, int64_t group) const {
  return folder_->get<std::vector<float>>(name_of(id, batch, group));
}

bool TextRows::has(NodeId id, int64_t batch) const {
  return folder_->find<std::string>(name_of(id, batch, 0)).has_value();
}

TextRows TextRows::variant(const std::string& name, std::set<NodeId> own) const {
  TextRows rows(*folder_, name);
  rows.original_ = this;
  rows.own_ = std::move(own);
  return rows;
}

bool TextRows::has_reached(const GraphParts& parts, std::span<const int64_t> batches,
                           int64_t stage) const {
  return std::ranges::all_of(parts.entering(stage), [&](NodeId id) {
    // Backwards, since the last are the likeliest to be missing.
    return std::all_of(batches.rbegin(), batches.rend(), [&](int64_t i) { return has(id, i); });
  });
}

int64_t TextRows::stage_reached(const GraphParts& parts, std::span<const int64_t> batches,
                                int64_t last) const {
  while (last > 0 && !has_reached(parts, batches, last)) --last;
  return last;
}

void TextRows::drop_before(const GraphParts& parts, int64_t stage) {
  folder_->flush();
  std::erase_if(own_, [&](NodeId id) { return !parts.is_needed_from(stage, id); });
  for (const std::string& name : folder_->names(start_)) {
    const auto id = static_cast<NodeId>(std::strtol(&name[start_.size()], nullptr, 10));
    if (!parts.is_needed_from(stage, id)) folder_->remove(name);
  }
}

void TextRows::drop_all() {
  for (const std::string& name : folder_->names(start_)) folder_->remove(name);
}

}  // namespace tileq
