#include "tools/report/labels.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <optional>

namespace tileq {
namespace {

// Costs are in pixels of distance from the point.
constexpr double kOverlapCost = 1e5;
constexpr double kStruckCost = 150;  // Of a line through a label.
constexpr double kCrossingCost = 25;
constexpr double kPointRadius = 6;
constexpr int kDirections = 24;
constexpr int kRounds = 4;

double distance(Spot a, Spot b) { return std::hypot(a.x - b.x, a.y - b.y); }

bool cross(Spot a, Spot b, Spot c, Spot d) {
  const auto side = [](Spot from, Spot to, Spot spot) {
    return (to.x - from.x) * (spot.y - from.y) - (to.y - from.y) * (spot.x - from.x);
  };
  return side(a, b, c) * side(a, b, d) < 0 && side(c, d, a) * side(c, d, b) < 0;
}

// A line that passes through a box crosses one of its diagonals.
bool strikes(Spot a, Spot b, const Box& box) {
  return cross(a, b, {box.left, box.top}, {box.right(), box.bottom()}) ||
         cross(a, b, {box.left, box.bottom()}, {box.right(), box.top});
}

class Placer {
 public:
  Placer(const std::vector<Label>& labels, const Box& area, const std::vector<Spot>& line)
      : labels_(labels), area_(area), line_(line), boxes_(labels.size()) {}

  // Later rounds let the first labels make way for those that came after them.
  std::vector<Box> run() {
    for (int round = 0; round < kRounds; ++round) {
      for (size_t i = 0; i < labels_.size(); ++i) place(i);
    }
    std::vector<Box> boxes;
    for (const auto& box : boxes_) boxes.push_back(box.value_or(Box{}));
    return boxes;
  }

 private:
  void place(size_t index) {
    const auto& [point, width, height] = labels_[index];
    double least = std::numeric_limits<double>::infinity();
    for (int ring = 0; ring * height / 2 < std::min(least, area_.width); ++ring) {
      const double reach = kPointRadius + 1 + ring * height / 2;
      for (int turn = 0; turn < kDirections; ++turn) {
        const double x = std::cos(2 * std::numbers::pi * turn / kDirections);
        const double y = -std::sin(2 * std::numbers::pi * turn / kDirections);
        const auto start = [&](double at, double direction, double size) {
          return at + reach * direction + size / 2 * (std::clamp(2 * direction, -1.0, 1.0) - 1);
        };
        const Box box{
            std::max(area_.left, std::min(start(point.x, x, width), area_.right() - width)),
            std::max(area_.top, std::min(start(point.y, y, height), area_.bottom() - height)),
            width, height};
        // A label above or below its point is the harder to match with it.
        const double cost = cost_of(index, box) + 3 * std::fabs(y);
        if (cost >= least) continue;
        least = cost;
        boxes_[index] = box;
      }
    }
  }

  double cost_of(size_t index, const Box& box) const {
    const Spot point = labels_[index].point;
    const Spot end = nearest_on(box, point);
    double cost = distance(point, end);
    for (size_t i = 1; i < line_.size(); ++i)
      cost += strikes(line_[i - 1], line_[i], box) ? kStruckCost : 0;
    for (size_t i = 0; i < labels_.size(); ++i) {
      const Spot other = labels_[i].point;
      const double gap = distance(other, nearest_on(box, other));
      if (gap < kPointRadius) cost += kOverlapCost;
      const std::optional<Box>& theirs = boxes_[i];
      if (i == index) continue;
      if (gap < 2 * kPointRadius) cost += kCrossingCost;  // It would seem to be the other's.
      if (!theirs) continue;
      const Spot their_end = nearest_on(*theirs, other);
      if (box.meets(*theirs)) cost += kOverlapCost;
      if (strikes(point, end, *theirs) || strikes(other, their_end, box)) cost += kStruckCost;
      if (cross(point, end, other, their_end)) cost += kCrossingCost;
    }
    return cost;
  }

  const std::vector<Label>& labels_;
  Box area_;
  const std::vector<Spot>& line_;
  std::vector<std::optional<Box>> boxes_;
};

}  // namespace

Spot nearest_on(const Box& box, Spot spot) {
  return {std::clamp(spot.x, box.left, box.right()), std::clamp(spot.y, box.top, box.bottom())};
}

std::vector<Box> place_labels(const std::vector<Label>& labels, const Box& area,
                              const std::vector<Spot>& line) {
  return Placer(labels, area, line).run();
}

}  // namespace tileq
