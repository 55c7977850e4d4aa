// SPDX-License-Identifier: Apache-2.0
#include "state/address_map.hpp"

#include "plan/range.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

namespace fusestep::detail {
namespace {

/// The values of a sum of strides, each times any whole number in a range of its own.
class StrideSums {
 public:
  void add(std::int64_t stride, std::int64_t least, std::int64_t most) {
    lowest_ += std::min(stride * least, stride * most);
    if (stride != 0) counts_[std::abs(stride)] += most - least;
  }

  [[nodiscard]] bool has_value_in(std::int64_t low, std::int64_t high) const {
    std::vector<Term> terms;
    Term smaller{};
    for (const auto& [stride, most] : counts_) {
      smaller = {stride, most, smaller.highest + stride * most, std::gcd(smaller.divisor, stride)};
      terms.push_back(smaller);
    }
    return reaches(terms, low - lowest_, high - lowest_);
  }

 private:
  struct Term {
    std::int64_t stride;
    std::int64_t most;
    std::int64_t highest;  ///< the largest sum of this term and all smaller ones
    std::int64_t divisor;  ///< the greatest common divisor of those terms' strides
  };

  /// Whether some sum lies in [low, high]. Tries each multiple of the largest stride whose
  /// remainder the other terms could reach. For parts of one array, there are only one or two.
  static bool reaches(std::span<const Term> terms, std::int64_t low, std::int64_t high) {
    if (terms.empty()) return low <= 0 && high >= 0;
    const Term& term = terms.back();
    low = std::max<std::int64_t>(low, 0);
    high = std::min(high, term.highest);
    if (low > high || high / term.divisor * term.divisor < low) return false;
    const std::int64_t others = term.highest - term.stride * term.most;
    const std::int64_t last = std::min(term.most, high / term.stride);
    for (std::int64_t k = divide_up(std::max<std::int64_t>(low - others, 0), term.stride);
         k <= last; ++k) {
      if (reaches(terms.first(terms.size() - 1), low - k * term.stride, high - k * term.stride)) {
        return true;
      }
    }
    return false;
  }

  std::map<std::int64_t, std::int64_t> counts_;
  std::int64_t lowest_ = 0;
};

std::span<const Strides::Axis> axes_of(const Strides& strides) {
  return std::span(strides.axes).first(static_cast<std::size_t>(strides.count));
}

std::intptr_t address_of(const Footprint& array) {
  return reinterpret_cast<std::intptr_t>(array.data);
}

/// From its lowest byte to past its highest.
Range hull_of(const Footprint& array) {
  Range hull{address_of(array), address_of(array)};
  if (array.strides == nullptr) return {hull.begin, hull.end + array.size * array.element_bytes};
  for (const Strides::Axis& axis : axes_of(*array.strides)) {
    (axis.stride < 0 ? hull.begin : hull.end) +=
        axis.stride * (axis.extent - 1) * array.element_bytes;
  }
  return {hull.begin, hull.end + array.element_bytes};
}

void add_offsets(StrideSums& sums, const Footprint& array, std::int64_t sign) {
  if (array.strides == nullptr) return sums.add(sign * array.element_bytes, 0, array.size - 1);
  for (const Strides::Axis& axis : axes_of(*array.strides)) {
    sums.add(sign * axis.stride * array.element_bytes, 0, axis.extent - 1);
  }
}

}  // namespace

bool repeats_elements(const Strides& strides) {
  // Two indices differ first on some axis, and on the later ones by any amount.
  for (auto axes = axes_of(strides); !axes.empty() && axes[0].extent > 1; axes = axes.subspan(1)) {
    StrideSums differences;
    differences.add(axes[0].stride, 1, axes[0].extent - 1);
    for (const Strides::Axis& axis : axes.subspan(1)) {
      differences.add(axis.stride, 1 - axis.extent, axis.extent - 1);
    }
    if (differences.has_value_in(0, 0)) return true;
  }
  return false;
}

bool share_memory(const Footprint& a, const Footprint& b) {
  if (a.size == 0 || b.size == 0 || hull_of(a).within(hull_of(b)).empty()) return false;
  StrideSums differences;
  add_offsets(differences, a, 1);
  add_offsets(differences, b, -1);
  const std::int64_t apart = address_of(b) - address_of(a);
  return differences.has_value_in(apart - a.element_bytes + 1, apart + b.element_bytes - 1);
}

std::optional<std::int32_t> AddressMap::overlap(const Footprint& array) const {
  if (array.size == 0) return std::nullopt;
  const Range hull = hull_of(array);
  for (auto other = std::make_reverse_iterator(dense_.lower_bound(hull.end));
       other != dense_.rend() && other->second.end > hull.begin; ++other) {
    const Footprint bytes{reinterpret_cast<const void*>(other->first), 1,
                          other->second.end - other->first};
    if (share_memory(array, bytes)) return other->second.owner;
  }
  for (auto other = strided_.upper_bound(hull.begin - widest_strided_);
       other != strided_.end() && other->first < hull.end; ++other) {
    if (share_memory(array, other->second.array)) return other->second.owner;
  }
  return std::nullopt;
}

void AddressMap::insert(const Footprint& array, std::int32_t owner) {
  if (array.size == 0) return;
  const Range hull = hull_of(array);
  if (array.strides == nullptr) {
    dense_[hull.begin] = {hull.end, owner};
  } else {
    strided_[hull.begin] = {array, owner};
    widest_strided_ = std::max(widest_strided_, hull.size());
  }
}

void AddressMap::erase(const Footprint& array) {
  if (array.size == 0) return;
  dense_.erase(hull_of(array).begin);
  strided_.erase(hull_of(array).begin);
}

}  // namespace fusestep::detail
