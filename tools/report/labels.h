// Finds places for the labels of a plot's points.
#pragma once

#include <vector>

namespace tileq {

struct Box {
  double left;
  double top;
  double width;
  double height;

  double right() const { return left + width; }
  double bottom() const { return top + height; }
  bool meets(const Box& other) const {
    return left < other.right() && other.left < right() && top < other.bottom() &&
           other.top < bottom();
  }
};

struct Spot {
  double x;
  double y;
};

struct Label {
  Spot point;
  double width;
  double height;
};

// The place on the box's edge that is nearest to the spot.
Spot nearest_on(const Box& box, Spot spot);

// A box for each label, within `area` and near its point. While there is room, none meets another,
// or a point. They also avoid `line`, a path, where that costs little.
std::vector<Box> place_labels(const std::vector<Label>& labels, const Box& area,
                              const std::vector<Spot>& line);

}  // namespace tileq
