// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cmath>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace example {

/// A square of values, row by row.
struct Panel {
  std::string title;
  std::vector<double> values;
};

/// Draws the panels side by side as SVG: white at 1, blue towards 1/4 and red towards 2.
inline void draw(const std::string& path, int side, const std::vector<Panel>& panels) {
  const std::size_t width = panels.size() * (side + 1) - 1;
  std::ofstream out(path);
  out << R"(<svg xmlns="http://www.w3.org/2000/svg" shape-rendering="crispEdges" width=")"
      << 12 * width << R"(" viewBox="0 -2 )" << width << ' ' << side + 2 << "\">\n";
  for (int left = 0; const Panel& panel : panels) {
    out << R"(<text y="-0.6" font-size="1.2" font-family="sans-serif" fill="grey" x=")" << left
        << "\">" << panel.title << "</text>\n";
    out << R"(<path fill="#f4f4f4" d="M)" << left << " 0h" << side << 'v' << side << 'H' << left
        << "z\"/>\n";
    for (int cell = 0; const double value : panel.values) {
      if (const long percent = std::lround(100 * (value > 1 ? value - 1 : (1 - value) / 0.75));
          percent > 0) {
        out << "<path fill=\"" << (value > 1 ? "#b2182b" : "#2166ac") << "\" opacity=\""
            << static_cast<double>(percent) / 100 << "\" d=\"M" << left + cell % side << ' '
            << cell / side << "h1v1h-1z\"/>\n";
      }
      ++cell;
    }
    left += side + 1;
  }
  if (!(out << "</svg>\n" << std::flush)) throw std::runtime_error("cannot write " + path);
}

}  // namespace example
