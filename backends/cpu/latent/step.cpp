// Latent attention, alone or fused with the heads' matrices before and after it.
#include <algorithm>
#include <numeric>
#include <utility>

#include "backends/cpu/latent/forms.h"

namespace tileq::cpu {
namespace {

// Absorbed queries are large, so a fused step makes them for this many tokens at a time.
constexpr int32_t kRoundTokens = 32;

LatentTokens tokens_of(const Pass& pass, const HostLatentCache& cache, const SequencePart& part) {
  return {cache, part.sequence, part.position, pass.batch.order.subspan(part.first, part.count)};
}

void need(Builder& builder, int64_t room_bytes, int64_t common_bytes) {
  builder.needs.room_bytes = std::max(builder.needs.room_bytes, room_bytes);
  builder.needs.common_bytes = std::max(builder.needs.common_bytes, common_bytes);
}

// A stack with a matrix for each head.
class HeadProducts {
 public:
  HeadProducts(const Tensor& stack, const Node& node, Builder& builder)
      : multiplier_(builder.multiplier({&stack}, node, std::make_shared<ColumnEnergies>())),
        heads_(stack.matrices()) {
    need(builder,
         multiplier_.room_bytes() + ActivationBuffer::bytes(kRoundTokens * multiplier_.spans()), 0);
  }

  // Token i has row from[i] of `x`, and row to[i] of `out`. All threads call it together.
  void multiply(Thread& thread, const float* x, std::span<const int32_t> from, float* out,
                std::span<const int32_t> to) const {
    const int64_t tokens = std::ssize(from);
    const int64_t columns = multiplier_.columns();
    std::array<int32_t, kRoundTokens> places;
    Operands operands{
        .plan = multiplier_.plan(tokens),
        .tokens = tokens,
        .activations = {thread.room + multiplier_.room_bytes(), tokens * multiplier_.spans()},
        .out = out,
        .places = places.data()};
    thread.worker.for_each(heads_, [&](int64_t head) {
      operands.expert = head;
      for (int64_t t = 0; t < tokens; ++t) {
        places[t] = static_cast<int32_t>(to[t] * heads_ + head);
        multiplier_.prepare(operands, t, x + (from[t] * heads_ + head) * columns);
      }
      for (int64_t block = 0; block < multiplier_.blocks(); ++block)
        multiplier_.multiply(operands, WorkItem{block, 1, 0, tokens}, thread.multiplier_scratch());
    });
  }

 private:
  Multiplier multiplier_;
  int64_t heads_;
};

// Long parts of a batch take the expanded form. The others' tokens share rounds of the absorbed
// one, so that the matrices are read once for many sequences.
class FusedForms {
 public:
  FusedForms(const op::LatentAttention& attention, const LatentSettings& settings, const Node& node,
             Builder& builder)
      : keys_(*attention.keys, node, builder),
        values_(*attention.values, node, builder),
        absorbed_(settings),
        expanded_(settings, builder.matrix(*attention.keys), builder.matrix(*attention.values),
                  builder.kernels) {
    need(builder, std::max(absorbed_.room_bytes(), expanded_.room_bytes()),
         absorbed_.common_bytes() + settings.heads * settings.latent_size * kRoundTokens * 4);
  }

  void operator()(const Pass& pass, const HostLatentCache& cache) const {
    Round round;
    for (SequencePart part : pass.batch.parts) {
      if (expanded_.is_faster(part)) {
        expanded_.attend(pass, tokens_of(pass, cache, part));
        continue;
      }
      while (part.count > 0) {
        const int32_t count = std::min(part.count, kRoundTokens - round.tokens);
        round.parts[round.count++] = {part.sequence, part.position, part.first, count};
        std::copy_n(&pass.batch.order[part.first], count, &round.indices[round.tokens]);
        round.tokens += count;
        part = {part.sequence, part.position + count, part.first + count, part.count - count};
        if (round.tokens == kRoundTokens) run(pass, cache, std::exchange(round, {}));
      }
    }
    if (round.tokens > 0) run(pass, cache, round);
  }

 private:
  struct Round {
    std::array<SequencePart, kRoundTokens> parts{};
    std::array<int32_t, kRoundTokens> indices{};
    int32_t count = 0;
    int32_t tokens = 0;
  };

  void run(const Pass& pass, const HostLatentCache& cache, const Round& round) const {
    auto* latents = reinterpret_cast<float*>(pass.thread.common + absorbed_.common_bytes());
    std::array<int32_t, kRoundTokens> all_rows;
    std::iota(all_rows.begin(), all_rows.end(), 0);
    const auto rows = std::span(all_rows).first(round.tokens);
    const auto indices = std::span(round.indices).first(round.tokens);
    keys_.multiply(pass.thread, pass.in[0], indices, latents, rows);
    const int32_t* next = rows.data();
    for (const SequencePart& part : std::span(round.parts).first(round.count)) {
      absorbed_.attend(pass, tokens_of(pass, cache, part), next, latents, latents);
      next += part.count;
    }
    values_.multiply(pass.thread, latents, rows, pass.out, indices);
  }

  HeadProducts keys_;
  HeadProducts values_;
  AbsorbedForm absorbed_;
  ExpandedForm expanded_;
};

// attend(pass, cache), once the cache has the batch's latents.
template <class Attend>
Step after_storing(const LatentSettings& settings, Builder& builder, Attend attend) {
  const LatentShape shape{settings.latent_size, settings.turned_size};
  return [shape, index = builder.add_state<HostLatentCache>(shape),
          kernels = builder.kernels.floats, attend = std::move(attend)](const Pass& pass) {
    const auto& cache = pass.state<HostLatentCache>(index);
    pass.thread.prepared_node = -1;
    for_each_light_item(pass, pass.rows, [&](int64_t token) {
      cache.write(kernels, pass.in[2] + token * shape.latent_size,
                  pass.in[3] + token * shape.turned_size,
                  cache.at(pass.batch.sequences[token], pass.batch.positions[token]));
    });
    attend(pass, cache);
  };
}

}  // namespace

Step make_step(const op::LatentAttention& attention, const Node& node, Builder& builder) {
  const int64_t turned_size = builder.width(node.inputs[3]);
  const bool is_exact = builder.options.precision == Precision::kExact;
  const LatentSettings settings{builder.width(node.inputs[1]) / turned_size,
                                builder.width(node.inputs[2]), turned_size, attention.scale,
                                is_exact ? builder.kernels.exact_packed : builder.kernels.packed};
  if (attention.keys != nullptr)
    return after_storing(settings, builder, FusedForms(attention, settings, node, builder));

  const AbsorbedForm form(settings);
  need(builder, form.room_bytes(), form.common_bytes());
  return after_storing(settings, builder, [form](const Pass& pass, const HostLatentCache& cache) {
    for (const SequencePart& part : pass.batch.parts) {
      form.attend(pass, tokens_of(pass, cache, part), &pass.batch.order[part.first], pass.in[0],
                  pass.out);
    }
  });
}

Step make_step(const op::EveryExpert& every, const Node& node, Builder& /*builder*/) {
  return for_each_row(
      node, [route = every.route()](const Pass& /*pass*/, int64_t /*row*/, std::span<float> out) {
        std::ranges::copy(route, out.begin());
      });
}

}  // namespace tileq::cpu
