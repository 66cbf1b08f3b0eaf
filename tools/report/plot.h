#pragma once

#include <string>
#include <vector>

namespace tileq {

struct PlotPoint {
  std::string label;
  std::string series;  // Each has a colour, and a place in the legend.
  double x;
  double y;
};

struct PlotTitles {
  std::string plot;
  std::string x;
  std::string y;
};

// The places of the points that no other beats, where less is better on both axes. By rising x.
std::vector<size_t> frontier(const std::vector<PlotPoint>& points);

// Labelled points and their frontier, as an SVG image. The y axis is logarithmic, and what is not
// positive lies on its floor.
std::string scatter_plot(const std::vector<PlotPoint>& points, const PlotTitles& titles);

}  // namespace tileq
