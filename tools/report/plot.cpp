#include "tools/report/plot.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "models/text/text.h"

namespace tileq {
namespace {

constexpr double kWidth = 760;
constexpr double kHeight = 460;
constexpr double kLeft = 80;
constexpr double kRight = 730;
constexpr double kTop = 20;
constexpr double kBottom = 400;

std::string label(double x, double y, std::string_view anchor, std::string_view text,
                  std::string_view more = {}) {
  std::string safe = printable(text);
  // XML forbids the last two code points of the first plane.
  for (const auto& [from, to] :
       {std::pair{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\uFFFE", "?"}, {"\uFFFF", "?"}})
    safe = replace_all(safe, from, to);
  return fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" text-anchor=\"{}\"{}>{}</text>\n", x, y,
                     anchor, more, safe);
}

std::string grid_line(double x1, double y1, double x2, double y2) {
  return fmt::format("<path d=\"M{:.1f} {:.1f}L{:.1f} {:.1f}\" stroke=\"#ddd\"/>\n", x1, y1, x2,
                     y2);
}

// 1, 2 or 5 times a power of ten.
double round_step(int index) {
  const int decade = static_cast<int>(std::floor(index / 3.0));
  return std::pow(10, decade) * std::array{1, 2, 5}[index - 3 * decade];
}

int step_index_below(double value) {
  int index = 3 * static_cast<int>(std::floor(std::log10(value))) + 2;
  while (round_step(index) > value) --index;
  return index;
}

}  // namespace

std::string scatter_plot(const std::vector<PlotPoint>& points, std::string_view x_title,
                         std::string_view y_title) {
  constexpr double kFloor = 1e-7;
  const auto [leftmost, rightmost] = std::ranges::minmax(points, {}, &PlotPoint::x);
  const auto [lowest, highest] = std::ranges::minmax(points, {}, &PlotPoint::y);
  const double step = round_step(
      step_index_below(std::max({rightmost.x - leftmost.x, rightmost.x / 20, kFloor}) / 3));
  const double x_from = std::ceil(leftmost.x / step - 1) * step;
  const auto x_steps = static_cast<int>((rightmost.x - x_from) / step) + 1;
  const int y_from = step_index_below(std::max(lowest.y, kFloor));
  const int y_to = step_index_below(std::max(highest.y, kFloor)) + 1;
  const auto x_at = [&](double x) {
    return std::lerp(kLeft, kRight, (x - x_from) / (x_steps * step));
  };
  const auto y_at = [&](double y) {
    return std::lerp(kBottom, kTop,
                     std::log(std::max(y, kFloor) / round_step(y_from)) /
                         std::log(round_step(y_to) / round_step(y_from)));
  };

  std::string svg = fmt::format(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0}\" height=\"{1}\" viewBox=\"0 0 {0} "
      "{1}\" "
      "font-family=\"sans-serif\" font-size=\"12\">\n<rect width=\"{0}\" height=\"{1}\" "
      "fill=\"white\"/>\n",
      kWidth, kHeight);
  for (int i = 0; i <= x_steps; ++i) {
    const double x = x_from + i * step;
    svg += grid_line(x_at(x), kTop, x_at(x), kBottom) +
           label(x_at(x), kBottom + 18, "middle", fmt::format("{:g}", x));
  }
  for (int i = y_from; i <= y_to; ++i) {
    const double y = y_at(round_step(i));
    svg += grid_line(kLeft, y, kRight, y) +
           label(kLeft - 8, y + 4, "end", fmt::format("{:g}", round_step(i)));
  }
  svg += label((kLeft + kRight) / 2, kBottom + 44, "middle", x_title);
  svg += label(-(kTop + kBottom) / 2, 20, "middle", y_title, " transform=\"rotate(-90)\"");
  for (const PlotPoint& point : points) {
    const double x = x_at(point.x);
    const bool leans_left = x > (kLeft + kRight) / 2;
    svg += fmt::format("<circle cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"4\" fill=\"#1f77b4\"/>\n", x,
                       y_at(point.y));
    svg += label(x + (leans_left ? -8 : 8), y_at(point.y) + 4, leans_left ? "end" : "start",
                 point.label);
  }
  return svg + "</svg>\n";
}

}  // namespace tileq
