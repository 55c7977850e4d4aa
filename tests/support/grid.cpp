// SPDX-License-Identifier: Apache-2.0
#include "support/grid.hpp"

namespace fusestep::test {

Grid::Grid(std::array<int, 3> parts, int rank) {
  for (std::size_t axis = 0; axis < parts.size(); rank /= parts.at(axis++)) {
    const auto edge = [&](int k) { return shape.at(axis) * k / parts.at(axis); };
    const int place = rank % parts.at(axis);
    offsets_.push_back(edge(place));
    extents_.push_back(edge(place + 1) - edge(place));
  }
}

bool Grid::is_field(const std::string& name) {
  return name.substr(0, name.find(' ')).ends_with(".0");
}

bool Grid::holds(std::size_t cell) const {
  for (std::size_t axis = shape.size(); axis-- > 0; cell /= shape.at(axis)) {
    const auto index = static_cast<std::int64_t>(cell % shape.at(axis)) - offsets_[axis];
    if (index < 0 || index >= extents_[axis]) return false;
  }
  return true;
}

Values Grid::mine(const Values& field) const {
  Values part;
  for (std::size_t cell = 0; cell < size; ++cell) {
    if (holds(cell)) part.push_back(field[cell]);
  }
  return part;
}

Readout Grid::mine(Readout arrays) const {
  for (auto& [name, values] : arrays) {
    if (is_field(name) && values.size() == size) values = mine(values);
  }
  return arrays;
}

Problem Grid::mine(Problem whole) const {
  for (GroupSpec& group : whole.groups) {
    TensorSpec& field = group.tensors[0];
    field.weights = mine(field.weights);
    field.shape = extents_;
    field.spacing = Spacing::ghost_cells;
    field.options.piece = Piece{.global_shape = {shape.begin(), shape.end()}, .offsets = offsets_};
  }
  return whole;
}

Problem with_fields(Problem problem) {
  for (GroupSpec& group : problem.groups) {
    group.tensors[0].shape = {Grid::shape.begin(), Grid::shape.end()};
  }
  return problem;
}

}  // namespace fusestep::test
