#include "tools/report/plot.h"

#include <random>

#include "tests/support.h"
#include "tools/report/labels.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("text");

TEST_CASE("25 labels meet neither each other nor a point, however the points crowd") {
  const Box area{80, 40, 800, 500};
  std::mt19937 engine(1);
  std::uniform_real_distribution<double> unit;
  for (const double spread : {0.0, 0.02, 0.2, 1.0}) {
    std::vector<Label> labels;
    for (int i = 0; i < 25; ++i) {
      const double along = spread * unit(engine);
      labels.push_back({{area.left + area.width * along, area.top + area.height * along},
                        40 + 200 * unit(engine),
                        14});
    }
    const std::vector<Box> boxes = place_labels(labels, area, {});
    int faults = 0;
    for (size_t i = 0; i < boxes.size(); ++i) {
      const Box& box = boxes[i];
      CHECK(box.width == labels[i].width);
      CHECK((box.left >= area.left && box.right() <= area.right() + 1e-6 && box.top >= area.top &&
             box.bottom() <= area.bottom() + 1e-6));
      for (size_t j = 0; j < boxes.size(); ++j) {
        const Box point{labels[j].point.x - 4, labels[j].point.y - 4, 8, 8};
        faults += (i != j && box.meets(boxes[j])) || box.meets(point) ? 1 : 0;
      }
    }
    CHECK(faults == 0);
  }
}

TEST_CASE("the frontier has the points that none beats") {
  const std::vector<PlotPoint> points = {{"", "", 3, 1}, {"", "", 1, 9},  {"", "", 2, 9},
                                         {"", "", 3, 2}, {"", "", 1, 10}, {"", "", 5, 0}};
  CHECK(frontier(points) == std::vector<size_t>{1, 0, 5});
  CHECK(frontier({{"", "", 1000, 2}, {"", "", 1001, 1}}) == std::vector<size_t>{1});
  const std::string svg = scatter_plot(points, {"A title", "x", "y"});
  check_contains(svg, ">A title</text>");
  CHECK(svg.find("nan") == std::string::npos);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
