#include "models/checkpoint/places.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <tuple>

#include "base/error.h"

namespace tileq {
namespace {

bool consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// Negative if there is none.
int32_t consume_number(std::string_view& text) {
  int32_t number = -1;
  text.remove_prefix(std::from_chars(text.data(), text.data() + text.size(), number).ptr -
                     text.data());
  return number;
}

// Whether `name` is a tensor of the place's module. If so, the place becomes that tensor's.
bool match(std::string_view name, Place& place) {
  std::string_view source = place.module.source;
  if (const size_t mark = source.find('#'); mark != std::string_view::npos) {
    if (!consume(name, source.substr(0, mark))) return false;
    place.expert = consume_number(name);
    if (place.expert < 0) return false;
    source.remove_prefix(mark + 1);
  }
  if (!consume(name, source)) return false;
  if (place.module.is_parameter) return name.empty();
  place.is_bias = name == ".bias";
  return place.is_bias || name == ".weight";
}

void consume_root(const TensorNames& names, std::string_view& name) {
  for (const std::string_view root : names.roots) {
    if (consume(name, root)) return;
  }
}

}  // namespace

int64_t layer_of(const TensorNames& names, std::string_view tensor) {
  consume_root(names, tensor);
  return consume(tensor, names.layers) ? consume_number(tensor) : -1;
}

bool Place::operator<(const Place& other) const {
  return std::tie(layer, order, is_bias, expert) <
         std::tie(other.layer, other.order, other.is_bias, other.expert);
}

std::string Place::name() const {
  const bool in_layer = layer != kBeforeLayers && layer != kAfterLayers;
  return concat(in_layer ? concat("blk.", layer, '.') : "", module.gguf,
                module.is_parameter ? ""
                : is_bias           ? ".bias"
                                    : ".weight");
}

Tensor Place::reshaped(const Tensor& tensor) const {
  return module.reshape == nullptr ? tensor : module.reshape(tensor, settings);
}

Places::Places(const Metadata& keys)
    : shape_(Hyperparameters::read(keys)),
      names_(shape_.architecture->tensor_names()),
      layers_(shape_.architecture->layers(shape_, keys)) {
  for (int64_t i = 0; i < shape_.prediction_layers; ++i)
    ++layers_.emplace_back(Layer(layers_.back())).index;
}

std::vector<Place> Places::in_layer(int64_t layer) const {
  Layer settings;
  Modules modules = layer == Place::kBeforeLayers ? names_.before_layers : names_.after_layers;
  if (layer != Place::kBeforeLayers && layer != Place::kAfterLayers) {
    settings = layers_[layer];
    modules = shape_.architecture->modules(settings);
    if (layer >= shape_.layers) modules = joined({modules, names_.prediction});
  }
  std::vector<Place> places;
  for (const Module& module : modules) {
    const auto order = std::ranges::find(modules, module.gguf, &Module::gguf) - modules.begin();
    places.push_back({.layer = layer, .module = module, .order = order, .settings = settings});
  }
  return places;
}

std::vector<Place> Places::of(std::string_view name) const {
  consume_root(names_, name);
  std::vector<int64_t> layers = {Place::kBeforeLayers, Place::kAfterLayers};
  if (consume(name, names_.layers)) {
    layers = {consume_number(name)};
    if (layers[0] < 0 || layers[0] >= std::ssize(layers_) || !consume(name, ".")) return {};
  }
  // Mixtral's name for it, which transformers 5 has dropped.
  const bool is_sparse_block = consume(name, "block_sparse_moe.");
  const std::string usual = concat(is_sparse_block ? "mlp." : "", name);
  std::vector<Place> found;
  for (const int64_t layer : layers) {
    for (Place& place : in_layer(layer)) {
      if (match(usual, place)) found.push_back(place);
    }
  }
  return found;
}

bool Places::ignores(std::string_view name) const {
  const auto is_in_name = [&](std::string_view part) {
    return name.find(part) != std::string_view::npos;
  };
  const int64_t layer = layer_of(names_, name);
  return std::ranges::any_of(names_.ignored, is_in_name) ||
         (layer >= 0 && layer < std::ssize(layers_) &&
          std::ranges::any_of(shape_.architecture->ignored_in(layers_[layer]), is_in_name));
}

bool Places::is_in_a_layer(std::string_view name) const {
  return concat('.', name).find(concat('.', names_.layers)) != std::string::npos;
}

std::vector<std::string> Places::all_names() const {
  std::set<Place> places;
  for (int64_t layer = Place::kBeforeLayers; layer <= shape_.layers; ++layer) {
    for (Place& place : in_layer(layer < shape_.layers ? layer : Place::kAfterLayers)) {
      places.insert(place);
      place.is_bias = !place.module.is_parameter;
      places.insert(place);
    }
  }
  std::vector<std::string> names;
  for (const Place& place : places) names.push_back(place.name());
  return names;
}

}  // namespace tileq
