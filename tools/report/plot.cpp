#include "tools/report/plot.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "models/text/text.h"
#include "tools/report/labels.h"

namespace tileq {
namespace {

constexpr double kWidth = 920;
constexpr Box kArea = {80, 44, 816, 500};
constexpr double kLineHeight = 14;
constexpr double kLegendRow = 20;
constexpr double kFloor = 1e-7;
constexpr size_t kLongestLabel = 40;
// Okabe and Ito's palette, which suits the colour-blind. Shapes tell further series apart.
constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                 "#b87f00", "#3c9bd0", "#000000"};

// Long names differ at either end.
std::string shortened(const std::string& name, size_t longest) {
  std::vector<std::string_view> characters;
  const std::string safe = printable(name);
  for (std::string_view rest = safe; !rest.empty(); rest.remove_prefix(characters.back().size()))
    characters.push_back(rest.substr(0, first_character(rest).bytes));
  if (characters.size() > longest) {
    characters.erase(characters.begin() + static_cast<int64_t>(longest / 2),
                     characters.end() - static_cast<int64_t>(longest / 2));
    characters[longest / 2] = "…";
  }
  std::string result;
  for (const std::string_view each : characters) result += each;
  return result;
}

// At 12 pixels, in DejaVu Sans, which is the widest of the usual fonts.
double width_of(std::string_view text) {
  double width = 0;
  for (; !text.empty(); text.remove_prefix(first_character(text).bytes)) {
    const char c = text[0];
    const auto is_among = [c](std::string_view set) { return set.find(c) != std::string::npos; };
    width += is_among("mwMW@%") || (c & 0x80) != 0 ? 12
             : is_among("iljtfrI.,:;-()/ ")        ? 4.8
             : c >= 'A' && c <= 'Z'                ? 9
                                                   : 7.7;
  }
  return width;
}

std::string text_at(Spot spot, std::string_view anchor, std::string_view text,
                    std::string_view more = {}) {
  std::string safe = printable(text);
  // XML forbids the last two code points of the first plane.
  for (const auto& [from, to] :
       {std::pair{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\uFFFE", "?"}, {"\uFFFF", "?"}})
    safe = replace_all(safe, from, to);
  return fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" text-anchor=\"{}\"{}>{}</text>\n", spot.x,
                     spot.y, anchor, more, safe);
}

std::string line_through(const std::vector<Spot>& spots, std::string_view colour, double width) {
  std::string path;
  for (const Spot& spot : spots)
    path += fmt::format("{}{:.1f} {:.1f}", path.empty() ? 'M' : 'L', spot.x, spot.y);
  return fmt::format("<path d=\"{}\" fill=\"none\" stroke=\"{}\" stroke-width=\"{}\"/>\n", path,
                     colour, width);
}

const char* colour_of(size_t series) { return kColours[series % kColours.size()]; }

std::string marker(Spot spot, size_t series) {
  const std::string paint = fmt::format(R"(fill="{}" stroke="white")", colour_of(series));
  if (series % 3 == 0) {
    return fmt::format("<circle cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"4.5\" {}/>\n", spot.x, spot.y,
                       paint);
  }
  return fmt::format("<path d=\"M{:.1f} {:.1f}{}z\" {}/>\n", spot.x, spot.y,
                     series % 3 == 1 ? "m-4-4h8v8h-8" : "m0-6l6 6-6 6-6-6", paint);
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

class Axes {
 public:
  explicit Axes(const std::vector<PlotPoint>& points) {
    const auto [leftmost, rightmost] = std::ranges::minmax(points, {}, &PlotPoint::x);
    const auto [lowest, highest] = std::ranges::minmax(points, {}, &PlotPoint::y);
    x_step_ = round_step(
        step_index_below(std::max({rightmost.x - leftmost.x, rightmost.x / 20, kFloor}) / 5));
    x_from_ = std::ceil(leftmost.x / x_step_ - 1) * x_step_;
    x_steps_ = static_cast<int>((rightmost.x - x_from_) / x_step_) + 1;
    y_from_ = step_index_below(std::max(lowest.y, kFloor));
    y_to_ = step_index_below(std::max(highest.y, kFloor)) + 1;
  }

  Spot at(double x, double y) const {
    const double least = round_step(y_from_);
    return {kArea.left + kArea.width * (x - x_from_) / (x_steps_ * x_step_),
            kArea.bottom() - kArea.height * std::log(std::max(y, kFloor) / least) /
                                 std::log(round_step(y_to_) / least)};
  }

  std::string grid() const {
    std::string svg;
    for (int i = 0; i <= x_steps_; ++i) {
      const double value = x_from_ + i * x_step_;
      const double x = at(value, 1).x;
      svg += line_through({{x, kArea.top}, {x, kArea.bottom()}}, "#e6e6e6", 1) +
             text_at({x, kArea.bottom() + 18}, "middle", fmt::format("{:g}", value));
    }
    for (int i = y_from_; i <= y_to_; ++i) {
      const double y = at(0, round_step(i)).y;
      svg += line_through({{kArea.left, y}, {kArea.right(), y}}, "#e6e6e6", 1) +
             text_at({kArea.left - 8, y + 4}, "end", fmt::format("{:g}", round_step(i)));
    }
    return svg;
  }

 private:
  double x_from_;
  double x_step_;
  int x_steps_;
  int y_from_;  // These two are for round_step.
  int y_to_;
};

// In rows under the axis. It moves `at` to its last row.
std::string legend(const std::vector<std::string>& series, Spot& at) {
  std::string svg;
  for (size_t i = 0; i <= series.size(); ++i) {
    const std::string name =
        i < series.size() ? shortened(series[i], kLongestLabel) : "best for its size";
    const double width = 44 + width_of(name);
    if (at.x + width > kWidth) at = {kArea.left, at.y + kLegendRow};
    svg += i < series.size() ? marker({at.x + 8, at.y - 4}, i)
                             : line_through({{at.x, at.y - 4}, {at.x + 16, at.y - 4}}, "#888", 1.5);
    svg += text_at({at.x + 22, at.y}, "start", name);
    at.x += width;
  }
  return svg;
}

// The frontier, and over it the points with their labels. It lists the series as they come.
std::string drawn(const std::vector<PlotPoint>& points, const Axes& axes,
                  std::vector<std::string>& series) {
  std::vector<Label> labels;
  for (const PlotPoint& point : points) {
    labels.push_back({axes.at(point.x, point.y),
                      width_of(shortened(point.label, kLongestLabel)) + 4, kLineHeight});
  }
  std::vector<Spot> line;
  for (const size_t i : frontier(points)) line.push_back(labels[i].point);
  const std::vector<Box> boxes = place_labels(labels, kArea, line);
  std::string below = line_through(line, "#888", 1.5);
  std::string above;
  for (size_t i = 0; i < points.size(); ++i) {
    const size_t number = std::ranges::find(series, points[i].series) - series.begin();
    if (number == series.size()) series.push_back(points[i].series);
    const Box& box = boxes[i];
    const Spot point = labels[i].point;
    const Spot end = nearest_on(box, point);
    if (std::hypot(end.x - point.x, end.y - point.y) > 10)
      below += line_through({point, end}, colour_of(number), 0.6);
    // Where the font is narrower than was allowed for, the text stays on the point's side.
    const double side = end.x == box.left ? 0 : end.x == box.right() ? 1 : 0.5;
    above += marker(point, number) +
             text_at({std::lerp(box.left + 2, box.right() - 2, side), box.bottom() - 3},
                     side == 0   ? "start"
                     : side == 1 ? "end"
                                 : "middle",
                     shortened(points[i].label, kLongestLabel),
                     fmt::format(" fill=\"{}\"", colour_of(number)));
  }
  return below + above;
}

}  // namespace

std::vector<size_t> frontier(const std::vector<PlotPoint>& points) {
  std::vector<size_t> order(points.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return std::tuple(points[i].x, points[i].y, i); });
  std::vector<size_t> best;
  for (const size_t i : order) {
    if (!best.empty() && points[i].y >= points[best.back()].y) continue;
    // Files of one type differ in size by a few keys, which is no advantage.
    if (!best.empty() && points[i].x < 1.002 * points[best.back()].x) best.pop_back();
    best.push_back(i);
  }
  return best;
}

std::string scatter_plot(const std::vector<PlotPoint>& points, const PlotTitles& titles) {
  const Axes axes(points);
  const double middle = kArea.left + kArea.width / 2;
  std::vector<std::string> series;
  std::string body = axes.grid() + drawn(points, axes, series);
  body += text_at({middle, 26}, "middle", shortened(titles.plot, 2 * kLongestLabel),
                  R"( font-size="16" font-weight="bold")");
  body += text_at({middle, kArea.bottom() + 40}, "middle", titles.x);
  body += text_at({-(kArea.top + kArea.height / 2), 20}, "middle",
                  shortened(titles.y, 2 * kLongestLabel), " transform=\"rotate(-90)\"");
  Spot end{kArea.left, kArea.bottom() + 68};
  body += legend(series, end);
  return fmt::format(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0}\" height=\"{1}\" "
      "viewBox=\"0 0 {0} {1}\" font-family=\"sans-serif\" font-size=\"12\">\n"
      "<rect width=\"{0}\" height=\"{1}\" fill=\"white\"/>\n{2}</svg>\n",
      kWidth, end.y + kLegendRow, body);
}

}  // namespace tileq
