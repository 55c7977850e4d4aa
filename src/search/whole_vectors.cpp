// SPDX-License-Identifier: Apache-2.0
#include "search/whole_vectors.hpp"

#include "kernels/search_kernels.hpp"
#include "state/state_access.hpp"

#include <algorithm>
#include <numeric>

namespace fusestep::detail {
namespace {

std::int64_t whole_size(const TensorEntry& tensor) {
  const TensorShape shape = tensor.whole_shape();
  return shape.rows * shape.columns;
}

/// Calls `body(access, values, places)` for each tensor, with room for its owned elements.
template <class Body>
void for_each_tensor(const OptimizerState& state,
                     const std::vector<std::vector<std::int64_t>>& places, TensorArray array,
                     std::int64_t copy, const Body& body) {
  for (std::size_t tensor = 0; tensor < places.size(); ++tensor) {
    if (places[tensor].empty()) continue;
    const StateAccess access(state, tensor);
    with_arithmetic(access.type_of(array), [&](auto real) {
      std::vector<decltype(real)> values(places[tensor].size());
      body(access.at(access.table().find(array)[copy]), values, places[tensor]);
    });
  }
}

}  // namespace

std::int64_t count_weights(const TensorList& list) {
  std::int64_t count = 0;
  for (const TensorEntry& tensor : list.tensors()) count += whole_size(tensor);
  return count;
}

WholeVectors::WholeVectors(const TensorList& list, std::span<const TensorRecord> records)
    : places_(records.size()) {
  std::vector<std::size_t> by_name(records.size());
  std::iota(by_name.begin(), by_name.end(), 0);
  std::ranges::sort(by_name, {},
                    [&](std::size_t k) { return std::string_view(list.tensors()[k].name); });
  std::int64_t start = 0;
  for (const std::size_t index : by_name) {
    const TensorEntry& tensor = list.tensors()[index];
    const std::vector<std::int64_t>& extents = tensor.layout.extents;
    const auto strides = tensor.layout.strides();
    for (std::int64_t k = records[index].owned.begin; k < records[index].owned.end; ++k) {
      std::int64_t place = 0;
      for (std::size_t axis = 0; axis < extents.size(); ++axis) {
        place = place * tensor.whole_extents()[axis] + k / strides.at(axis) % extents[axis] +
                (tensor.piece ? tensor.piece->offsets[axis] : 0);
      }
      places_[index].push_back(start + place);
    }
    start += whole_size(tensor);
  }
}

void WholeVectors::read(const OptimizerState& state, int array, std::int64_t copy,
                        double* whole) const {  // NOLINT(readability-non-const-parameter): written
  const auto which = static_cast<TensorArray>(array);
  for_each_tensor(
      state, places_, which, copy, [&](const auto& access, auto& values, const auto& places) {
        if (!access.is_first_holder(which)) return;
        access.read(which, access.owned(which), values.data());
        for (std::size_t k = 0; k < values.size(); ++k) {
          whole[places[k]] =
              array == SearchArrays::gradients ? unless_held(values[k], values[k]) : values[k];
        }
      });
}

void WholeVectors::write(const OptimizerState& state, int array, std::int64_t copy,
                         const double* whole) const {
  const auto which = static_cast<TensorArray>(array);
  for_each_tensor(
      state, places_, which, copy,
      [&]<class Real>(const auto& access, std::vector<Real>& values, const auto& places) {
        for (std::size_t k = 0; k < values.size(); ++k) values[k] = Real(whole[places[k]]);
        access.write(which, access.owned(which), values.data());
      });
}

}  // namespace fusestep::detail
