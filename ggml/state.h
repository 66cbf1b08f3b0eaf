// What a model remembers of its sequences between runs.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "ggml/batch.h"

namespace tileq {

struct Extent {
  int64_t length = 0;
  // The sequence can be cut back to this length or a greater one, or else to nothing.
  int64_t earliest = 0;
};

// One layer's memory of every sequence, where its backend keeps it. A KV cache is one kind. State
// checks the arguments.
class LayerState {
 public:
  virtual ~LayerState() = default;

  virtual int64_t bytes() const = 0;
  // For a backend that measures all that it needs before it takes any.
  virtual void allocate() {}
  // Unless 0, states of one name hold the same, in the parts of a graph that was split.
  virtual int64_t name() const { return 0; }

  // How far back this layer can take a sequence that has reached `length`.
  virtual int64_t earliest(int64_t length) const = 0;
  // Whether that is always `length` itself, since each token overwrites what the layer held.
  virtual bool is_recurrent() const { return false; }
  virtual void copy(int64_t from, int64_t to, Extent extent) = 0;

  // The saved form depends on neither the backend nor the sizes in Limits.
  virtual int64_t saved_bytes(Extent extent) const = 0;
  virtual void save(int64_t sequence, Extent extent, uint8_t* out) const = 0;
  // `extent` is the one that was saved. What the layer has no room for is left out.
  virtual void load(int64_t sequence, Extent extent, const uint8_t* bytes) = 0;
};

using LayerStates = std::vector<std::shared_ptr<LayerState>>;

// Lets a backend give one state to the steps that name it.
class NamedStates {
 public:
  struct Use {
    size_t index;
    bool is_first;  // That step writes the state, and later ones only read it.
  };

  // `add` makes a state and returns its index. The name 0 always gets a new one.
  template <class Add>
  Use use(int64_t name, const Add& add) {
    if (name != 0 && indices_.contains(name)) return {indices_.at(name), false};
    return {indices_[name] = add(), true};
  }

 private:
  std::map<int64_t, size_t> indices_;
};

// Sequences are numbered from 0, and start empty. Without layers they stay so. A call that refuses
// changes nothing. One thread at a time, and not during a run.
class State {
 public:
  // `model` is the graph's fingerprint.
  State(LayerStates layers, const Limits& limits, uint64_t model);

  uint64_t model() const { return model_; }
  Extent extent(int64_t sequence) const;
  // If so, a sequence can only go on or start again. To return to a length, copy or save it there.
  bool is_recurrent() const;

  // Keeps the first `length` tokens. Refuses to go back further than Extent::earliest.
  void cut(int64_t sequence, int64_t length);
  // Replaces `to`.
  void copy(int64_t from, int64_t to);

  // Any program of the same model and cache types can load the bytes, on any backend.
  int64_t saved_bytes(int64_t sequence) const;
  // Writes that many.
  void save(int64_t sequence, uint8_t* out) const;
  std::vector<uint8_t> save(int64_t sequence) const;
  // Replaces the sequence. Refuses bytes that are damaged or another model's, or too many tokens.
  void load(int64_t sequence, std::span<const uint8_t> bytes);

  // For Program: refuses a batch that leaves a gap or goes back too far, or else takes it as run.
  void advance(std::span<const SequencePart> parts);

 private:
  void check_return(int64_t sequence, int64_t length) const;
  Extent grown(Extent extent, int64_t length) const;
  int64_t saved_bytes(Extent extent) const;

  LayerStates layers_;
  Limits limits_;
  uint64_t model_;
  std::vector<Extent> extents_;
};

}  // namespace tileq
