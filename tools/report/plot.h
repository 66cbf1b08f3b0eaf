#pragma once

#include <string>
#include <vector>

namespace tileq {

struct PlotPoint {
  std::string label;
  double x;
  double y;
};

// Labelled points, as an SVG image. The y axis is logarithmic, and what is not positive lies on its
// floor.
std::string scatter_plot(const std::vector<PlotPoint>& points, std::string_view x_title,
                         std::string_view y_title);

}  // namespace tileq
