#include "pipeline/quantize/probe.h"

#include "base/cancel.h"
#include "models/architecture.h"
#include "models/context.h"
#include "models/sampler.h"
#include "models/tokenizer/tokenizer.h"

namespace tileq {
namespace {

constexpr int64_t kProbeChunks = 4;
constexpr int64_t kProbeContext = 256;

// Changing these changes which types a budget chooses.
constexpr std::array<std::string_view, kProbeChunks> kPassages = {
    R"(The Suez Canal is an artificial waterway in Egypt that links the Mediterranean with the Red Sea. Digging began in April 1859 and took ten years, at first by forced labour and later with steam dredgers brought from France. When it opened, the voyage from London to Bombay became about 7,000 kilometres shorter, and within a generation steamships had taken most of that trade from sail. Deep in debt, the Egyptian government sold its shares to Britain in 1875. The canal was nationalized in 1956, closed by war between 1967 and 1975, and widened several times afterwards.

It also had an effect that nobody had planned. The Red Sea is saltier and poorer in nutrients than the eastern Mediterranean, so its species were well prepared to move north, whereas few made the opposite journey. At first the Bitter Lakes, which lie along the route, were too salty for most larvae to survive. As the lakes were diluted, that barrier weakened. Biologists have since recorded several hundred newcomers, among them rabbitfish, which graze rocky reefs bare, and a pufferfish whose flesh contains a powerful nerve poison. Some are now important to local fisheries; others clog the cooling intakes of power stations every summer. Warmer winters have allowed many of them to spread west as far as Sicily and Tunisia.)",
    R"(The ferry was late again, and by the time it came round the headland the rain had soaked through both of her coats. "You could have waited inside," said the ticket seller, who had watched her for an hour without opening the door. She didn't answer. She was counting the people on deck, and there was one too few.

"He'll be on the next one," her brother said. "There isn't a next one. Not until Thursday." "Then he'll be here on Thursday, and you can shout at him when you're dry." They walked back up the hill, past the shuttered bakery and the school where neither of them had learned much.

Question: Why is the woman upset, and how can you tell?
Answer: She expected someone to arrive, and he has not. The story never says so directly, but there are three clues:
1. She waits outside in the rain, which suggests that she is anxious.
2. She counts the passengers and finds "one too few".
3. Her brother tries to comfort her.

Question: Thanks! Could you also suggest something cheap that I can cook for four people tonight? I have rice, eggs and half a cabbage.
Answer: Sure. Fried rice would work well. Cook 300 g of rice and let it cool, shred the cabbage finely, and fry it over a high heat with some garlic. Push it aside, scramble the eggs, then stir in the rice and season with soy sauce.)",
    R"(import heapq
from collections import defaultdict


def cheapest_routes(roads: list[tuple[str, str, float]], start: str) -> dict[str, float]:
    """Return the lowest toll from `start` to each town that can be reached."""
    exits = defaultdict(list)
    for here, there, toll in roads:
        if toll < 0:
            raise ValueError(f"negative toll between {here} and {there}")
        exits[here].append((there, toll))
    best, queue = {}, [(0.0, start)]
    while queue:
        paid, town = heapq.heappop(queue)
        if town not in best:
            best[town] = paid
            for there, toll in exits[town]:
                heapq.heappush(queue, (paid + toll, there))
    return best

Each road is pushed at most once, so with $m$ roads the running time is $O(m \log m)$. The same data can be read from a database:

SELECT origin, destination, MIN(toll) AS toll FROM roads WHERE closed_at IS NULL GROUP BY 1, 2;

const total = trips.filter((trip) => trip.paid).reduce((sum, { toll }) => sum + toll, 0);
console.log(JSON.stringify({ count: trips.length, total }, null, 2));)",
    R"(A tank holds 240 litres. One pipe fills it in 12 minutes and another empties it in 20. With both open, the level rises by 20 - 12 = 8 litres a minute, so the tank is full after 240 / 8 = 30 minutes.

Shares in European banks fell sharply on Tuesday after the central bank signalled that interest rates would stay high for longer than investors had expected. Officials said that inflation, although down from its peak, was still being driven by wages and by the cost of services. In a separate ruling, an appeals court found that tenants may withhold part of their rent if a landlord fails to repair the heating within a reasonable time. Doctors advise patients with high blood pressure to eat less salt and to exercise regularly.

Le marché ouvre tous les samedis matin sur la place de l'église. Wegen Bauarbeiten fahren die Züge bis Ende März nur alle zwei Stunden. Mañana por la tarde se esperan lluvias fuertes en el norte del país. 这座城市的冬天很冷，但是夏天常常下雨。Библиотека закрыта по понедельникам. 駅の近くに新しい本屋ができました。)"};

int64_t probe_context(const ModelData& model) {
  return std::clamp<int64_t>(Hyperparameters::read(model.metadata).context, 2, kProbeContext);
}

std::optional<Tokenizer> tokenizer_of(const ModelData& model) {
  try {
    return std::make_optional<Tokenizer>(model.metadata);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

Chunks probe_from(const Chunks& text) {
  Chunks probe{std::min(kProbeContext, text.context), {}};
  const int64_t count = std::min(text.count(), kProbeChunks * kProbeContext / probe.context);
  for (int64_t i = 0; i < count; ++i) {
    const auto chunk =
        text.chunk(text.count() - 1 - i * std::max<int64_t>(1, text.count() / (2 * count)))
            .first(probe.context);
    probe.tokens.insert(probe.tokens.end(), chunk.begin(), chunk.end());
  }
  return probe;
}

std::optional<Chunks> built_in_probe(const ModelData& model) {
  const std::optional<Tokenizer> tokenizer = tokenizer_of(model);
  if (!tokenizer) return {};
  Chunks probe{probe_context(model), {}};
  for (size_t i = 0; i < kPassages.size(); ++i) {
    // A tokenizer that makes few tokens of one passage goes on into the next.
    const std::vector<int32_t> tokens =
        tokenizer->encode(concat(kPassages[i], "\n\n", kPassages[(i + 1) % kPassages.size()]), {});
    if (std::ssize(tokens) < probe.context) return {};
    probe.tokens.insert(probe.tokens.end(), tokens.begin(), tokens.begin() + probe.context);
  }
  return probe;
}

Chunks blank_probe(const ModelData& model) {
  return {probe_context(model), std::vector<int32_t>(kProbeChunks * probe_context(model))};
}

Chunks probe_written_by(const ModelData& model, const Backend& backend) {
  Chunks text{probe_context(model), {}};
  Context writer(model, backend, {1, 1, text.context});
  const auto first =
      static_cast<int32_t>(model.metadata.integer("tokenizer.ggml.bos_token_id", 0, INT32_MAX, 0));
  Sampler sampler({.temperature = 1});
  int32_t next = 0;
  for (int64_t i = 0; i < kProbeChunks * text.context; ++i) {
    check_cancelled();
    text.tokens.push_back(i % text.context == 0 ? first : next);
    writer.evaluate(
        std::span(text.tokens).last(1), i % text.context, 1,
        [&](int64_t /*first*/, std::span<const float> logits) { next = sampler.pick(logits); });
  }
  return text;
}

}  // namespace tileq
