// The steps of a gated delta net. A work item takes one sequence's tokens in order, for some
// channels or heads, so it is alone in touching their state.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "backends/cpu/step.h"
#include "backends/recurrent_state.h"
#include "base/buffer.h"

namespace tileq::cpu {
namespace {

constexpr int64_t kAhead = 2;  // How many tokens early their rows are fetched.

class HostState final : public RecurrentState {
 public:
  HostState(int64_t count, const Limits& limits)
      : RecurrentState(count, limits), memory_(bytes()) {}

  float* of(int64_t sequence) const { return memory_.data<float>() + sequence * floats(); }

  void copy(int64_t from, int64_t to, Extent extent) override {
    load(to, extent, reinterpret_cast<const uint8_t*>(of(from)));
  }
  void save(int64_t sequence, Extent extent, uint8_t* out) const override {
    std::memcpy(out, of(sequence), saved_bytes(extent));
  }
  void load(int64_t sequence, Extent extent, const uint8_t* saved) override {
    std::memcpy(of(sequence), saved, saved_bytes(extent));
  }

 private:
  Buffer memory_;
};

// body(part, item), for each part of the batch and each item below `items`.
template <class Body>
void for_each_part(const Pass& pass, int64_t items, const Body& body) {
  const int64_t parts = std::ssize(pass.batch.parts);
  // Parts differ in length, so every thread's range has some of each.
  pass.thread.worker.for_each(
      items * parts, [&](int64_t item) { body(pass.batch.parts[item % parts], item / parts); });
}

class ConvolutionStep {
 public:
  ConvolutionStep(const op::Convolution& convolution, const Node& node, Builder& builder)
      : width_(node.width),
        history_(static_cast<int>(convolution.weights->columns()) - 1),
        state_(builder.add_state<HostState>(history_ * width_)),
        weights_(convolution.by_tap()),
        convolve_(builder.kernels.floats.delta.convolve) {
    builder.weight_bytes += std::ssize(weights_) * int64_t{sizeof(float)};
  }

  void operator()(const Pass& pass) const {
    for_each_part(pass, ceil_div(width_, kItemChannels),
                  [&](const SequencePart& part, int64_t item) {
                    convolve(pass, part, item * kItemChannels);
                  });
  }

 private:
  static constexpr int64_t kItemChannels = 512;

  void convolve(const Pass& pass, const SequencePart& part, int64_t first) const {
    const int64_t count = std::min(kItemChannels, width_ - first);
    float* earlier = pass.state<HostState>(state_).of(part.sequence) + first;
    const auto offset = [&](int64_t t) {
      return pass.batch.order[part.first + t] * width_ + first;
    };
    const auto row = [&](int64_t t) {
      return t < 0 ? earlier + (history_ + t) * width_ : pass.in[0] + offset(t);
    };
    for (int k = 0; part.position == 0 && k < history_; ++k)
      std::fill_n(earlier + k * width_, count, 0.0F);

    std::array<const float*, kMaxConvolutionTaps> rows{};
    for (int64_t t = 0; t < part.count; ++t) {
      if (t + kAhead < part.count) prefetch_vector(row(t + kAhead), count);
      for (int k = 0; k <= history_; ++k) rows[k] = row(t - history_ + k);
      convolve_(rows.data(), &weights_[first], width_, history_ + 1, count, pass.out + offset(t));
    }
    for (int k = 0; k < history_; ++k) std::copy_n(rows[k + 1], count, earlier + k * width_);
  }

  int64_t width_;
  int history_;
  size_t state_;
  std::vector<float> weights_;
  decltype(DeltaKernels::convolve) convolve_;
};

class DeltaRuleStep {
 public:
  DeltaRuleStep(const op::DeltaRule& rule, Builder& builder)
      : heads_(rule.heads),
        state_(builder.add_state<HostState>(int64_t{heads_.value_heads} * heads_.matrix_floats())),
        rates_(builder.vector(rule.rates)),
        bias_(builder.vector(rule.bias)),
        key_gains_(heads_.key_size, 1 / std::sqrt(static_cast<float>(heads_.key_size))),
        query_gains_(heads_.key_size, 1 / static_cast<float>(heads_.key_size)),
        // Under exact precision, a token's result must not depend on its batch.
        may_solve_(builder.options.precision == Precision::kFast),
        kernels_(builder.kernels.floats) {}

  void operator()(const Pass& pass) const {
    // Value heads share the work on their key head, unless that would leave threads idle.
    const bool is_enough =
        heads_.key_heads * std::ssize(pass.batch.parts) >= pass.thread.worker.count();
    const int together = is_enough ? heads_.sharing() : 1;
    for_each_part(pass, heads_.value_heads / together, [&](const SequencePart& part, int64_t item) {
      run(pass, part, static_cast<int>(item) * together, together);
    });
  }

 private:
  // Fewer tokens do not repay the products of DeltaKernels::solve.
  static constexpr int kLeastSolved = 8;

  // Here, value heads are numbered by key head.
  void run(const Pass& pass, const SequencePart& part, int first_head, int count) const {
    auto& chunk = pass.thread.scratch_as<DeltaChunk>();
    float* matrices = pass.state<HostState>(state_).of(part.sequence);
    const int key_head = first_head / heads_.sharing();
    for (int done = 0; done < part.count; done += kChunkTokens) {
      const auto tokens =
          pass.batch.order.subspan(part.first + done, std::min(kChunkTokens, part.count - done));
      take_keys(pass, tokens, key_head, chunk);
      const bool solves = may_solve_ && chunk.tokens >= kLeastSolved;
      if (solves) kernels_.delta.relate(chunk);
      for (int i = first_head; i < first_head + count; ++i) {
        const int head = heads_.value_head(key_head, i % heads_.sharing());
        DeltaValues values = take_values(pass, tokens, head);
        values.matrix = matrices + head * heads_.matrix_floats();
        if (part.position + done == 0) std::fill_n(values.matrix, heads_.matrix_floats(), 0.0F);
        (solves ? kernels_.delta.solve : kernels_.delta.step_through)(chunk, values);
      }
    }
  }

  void take_keys(const Pass& pass, std::span<const int32_t> tokens, int key_head,
                 DeltaChunk& chunk) const {
    const int size = chunk.key_size = heads_.key_size;
    chunk.value_size = heads_.value_size;
    chunk.tokens = static_cast<int>(tokens.size());
    const auto query_of = [&](int64_t t) {
      return pass.in[0] + int64_t{tokens[t]} * heads_.width() + key_head * size;
    };
    // The kernel goes by the mean square, and the gains make up for that.
    const float epsilon = kDeltaEpsilon / static_cast<float>(size);
    for (int t = 0; t < chunk.tokens; ++t) {
      if (t + kAhead < chunk.tokens) {
        prefetch_vector(query_of(t + kAhead), size);
        prefetch_vector(query_of(t + kAhead) + heads_.key_width(), size);
      }
      float* key = chunk.vectors + 2 * t * size;
      kernels_.normalize(query_of(t) + heads_.key_width(), key_gains_.data(), nullptr, size,
                         epsilon, false, key);
      kernels_.normalize(query_of(t), query_gains_.data(), nullptr, size, epsilon, false,
                         key + size);
    }
  }

  DeltaValues take_values(const Pass& pass, std::span<const int32_t> tokens, int head) const {
    DeltaValues own{};
    const int first = head * heads_.value_size;
    for (size_t t = 0; t < tokens.size(); ++t) {
      const int64_t token = tokens[t];
      own.values[t] = pass.in[0] + token * heads_.width() + 2 * heads_.key_width() + first;
      own.outputs[t] = pass.out + token * heads_.value_width() + first;
      const int64_t gate = token * heads_.value_heads + head;
      own.decays[t] = decay_of(rates_[head], pass.in[1][gate] + bias_[head]);
      own.strengths[t] = 1 / (1 + std::exp(-pass.in[2][gate]));
    }
    return own;
  }

  static float decay_of(float rate, float x) {
    return std::exp(rate * (std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)))));
  }

  DeltaHeads heads_;
  size_t state_;
  std::vector<float> rates_;
  std::vector<float> bias_;
  std::vector<float> key_gains_;
  std::vector<float> query_gains_;
  bool may_solve_;
  FloatKernels kernels_;
};

}  // namespace

Step make_step(const op::Convolution& convolution, const Node& node, Builder& builder) {
  return ConvolutionStep(convolution, node, builder);
}

Step make_step(const op::DeltaRule& rule, const Node& /*node*/, Builder& builder) {
  return DeltaRuleStep(rule, builder);
}

}  // namespace tileq::cpu
