// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <string>
#include <vector>

namespace example {

struct Curve {
  struct Point {
    int gradients;
    double error;
  };

  std::string name;
  std::vector<Point> points{};
};

/// Writes an SVG file with the errors on a logarithmic axis, against the number of gradients.
inline void draw(const std::string& path, const std::vector<Curve>& curves) {
  constexpr double left = 60, top = 20, wide = 480, high = 300;
  constexpr std::array colours{"#999999", "#e69f00", "#56b4e9", "#009e73", "#8c6d31",
                               "#cc79a7", "#0072b2", "#000000", "#d55e00"};
  int most = 1, decades = 1;
  for (const Curve& curve : curves) {
    for (const auto& [gradients, error] : curve.points) {
      most = std::max(most, gradients);
      if (error < 1) decades = std::max(decades, static_cast<int>(std::ceil(-std::log10(error))));
    }
  }
  const auto x_of = [&](double gradients) { return std::lround(left + wide * gradients / most); };
  const auto y_of = [&](double error) {
    return std::lround(top - high * std::log10(std::fmin(error, 1)) / decades);
  };

  std::ofstream svg;
  svg.exceptions(std::ios::failbit | std::ios::badbit);
  svg.open(path);
  const auto label = [&](auto x, auto y, const char* anchor, const char* colour, const auto& text) {
    svg << "<text x='" << x << "' y='" << y << "' text-anchor='" << anchor << "' fill='" << colour
        << "'>" << text << "</text>\n";
  };
  svg << "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 660 370' font-family='sans-serif' "
         "font-size='13'>\n<rect width='660' height='370' fill='white'/>\n";
  for (int decade = 0; decade <= decades; ++decade) {
    const auto y = y_of(std::pow(10, -decade));
    svg << "<path d='M" << left << ' ' << y << 'h' << wide << "' stroke='#ddd'/>\n";
    label(left - 8, y + 4, "end", "black", decade == 0 ? "1" : "1e-" + std::to_string(decade));
  }
  for (int k = 0; k <= 4; ++k)
    label(x_of(most * k / 4.0), top + high + 18, "middle", "black", most * k / 4);
  label(left + wide / 2, top + high + 40, "middle", "black",
        "relative error of the solution, against the number of gradients");
  for (std::size_t k = 0; k < curves.size(); ++k) {
    const char* colour = colours.at(k % colours.size());
    svg << "<polyline fill='none' stroke-width='2' stroke='" << colour << "' points='";
    for (const auto& [gradients, error] : curves[k].points)
      svg << x_of(gradients) << ',' << y_of(error) << ' ';
    svg << "'/>\n";
    label(left + wide + 12, 30 + 20 * k, "start", colour, curves[k].name);
  }
  svg << "</svg>\n";
  svg.close();
}

}  // namespace example
