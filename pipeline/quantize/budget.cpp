#include "pipeline/quantize/budget.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "base/cancel.h"

namespace tileq {
namespace {

// From the offer now taken in one list to another.
struct Move {
  size_t list;
  size_t offer;
  int64_t bytes;
  double cost;
};

class Basket {
 public:
  explicit Basket(const std::vector<std::vector<Offer>>& lists) : lists_(lists) {
    for (const auto& list : lists) {
      const auto smallest = std::ranges::min_element(
          list, {}, [](const Offer& offer) { return std::pair(offer.bytes, offer.cost); });
      taken_.push_back(smallest - list.begin());
      bytes_ += smallest->bytes;
    }
  }

  // Makes the move that saves the most for each byte, among those that fit.
  bool upgrade(int64_t most) {
    std::optional<Move> best;
    const auto rate = [](const Move& move) {
      return move.cost / static_cast<double>(std::max<int64_t>(move.bytes, 1));
    };
    for (const Move& move : moves()) {
      if (move.cost < 0 && bytes_ + move.bytes <= most && (!best || rate(move) < rate(*best)))
        best = move;
    }
    if (best) make(*best);
    return best.has_value();
  }

  // Makes the cheapest pair of moves that ends in range, or else that comes closest below it.
  bool fill(int64_t least, int64_t most) {
    if (bytes_ >= least) return false;
    const std::vector<Move> all = moves();
    std::pair best_merit(bytes_, std::numeric_limits<double>::infinity());
    std::optional<std::pair<Move, Move>> best;
    for (const Move& a : all) {
      for (const Move& b : all) {
        const bool is_one = &a == &b;
        const int64_t total = bytes_ + a.bytes + (is_one ? 0 : b.bytes);
        const std::pair merit(std::min(total, least), -a.cost - (is_one ? 0 : b.cost));
        if ((a.list == b.list && !is_one) || total > most || merit <= best_merit) continue;
        best_merit = merit;
        best = {a, b};
      }
    }
    if (!best) return false;
    make(best->first);
    make(best->second);
    return true;
  }

  const std::vector<size_t>& taken() const { return taken_; }

 private:
  std::vector<Move> moves() const {
    std::vector<Move> all;
    for (size_t list = 0; list < lists_.size(); ++list) {
      const Offer& held = lists_[list][taken_[list]];
      for (size_t i = 0; i < lists_[list].size(); ++i) {
        all.push_back(
            {list, i, lists_[list][i].bytes - held.bytes, lists_[list][i].cost - held.cost});
      }
    }
    return all;
  }

  void make(const Move& move) {
    bytes_ += lists_[move.list][move.offer].bytes - lists_[move.list][taken_[move.list]].bytes;
    taken_[move.list] = move.offer;
  }

  const std::vector<std::vector<Offer>>& lists_;
  std::vector<size_t> taken_;
  int64_t bytes_ = 0;
};

}  // namespace

std::vector<size_t> spend(const std::vector<std::vector<Offer>>& lists, int64_t least,
                          int64_t most) {
  Basket basket(lists);
  while (basket.upgrade(most)) check_cancelled();
  while (basket.fill(least, most)) check_cancelled();
  return basket.taken();
}

}  // namespace tileq
