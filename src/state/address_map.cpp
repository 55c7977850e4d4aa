// SPDX-License-Identifier: Apache-2.0
#include "state/address_map.hpp"

#include "plan/range.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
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

/// The bytes that an array covers, if addresses are taken modulo `period`.
std::int64_t width_in(const Footprint& array, std::int64_t period) {
  if (array.strides == nullptr) return array.size * array.element_bytes;
  std::int64_t width = array.element_bytes;
  for (const Strides::Axis& axis : axes_of(*array.strides)) {
    const std::int64_t step = std::abs(axis.stride) * array.element_bytes;
    if (step % period != 0) width += step * (axis.extent - 1);
  }
  return width;
}

/// The stride of which the array covers the least part.
std::int64_t period_of(const Footprint& array) {
  std::int64_t best = 1;
  if (array.strides == nullptr) return best;
  const auto part = [&](std::int64_t period) {
    return static_cast<double>(width_in(array, period)) / static_cast<double>(period);
  };
  for (const Strides::Axis& axis : axes_of(*array.strides)) {
    const std::int64_t step = std::abs(axis.stride) * array.element_bytes;
    if (step > 0 && part(step) < part(best)) best = step;
  }
  return best;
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

AddressMap::Family::Key AddressMap::Family::key_of(const Footprint& array) {
  const Range hull = hull_of(array);
  const int level = std::bit_width(static_cast<std::uint64_t>(hull.size()));
  return {level, hull.begin >> level, period_of(array)};
}

std::optional<std::int32_t> AddressMap::Family::overlap(const Footprint& array,
                                                        std::int64_t period) const {
  // An array of a shorter period comes back several times within this one.
  std::int64_t pace = std::gcd(period, period_of(array));
  if (width_in(array, period) < period || period / pace > std::ssize(by_phase)) pace = period;
  const std::int64_t length = std::min(pace, widest - 1 + width_in(array, pace));
  const std::int64_t low = ((hull_of(array).begin - widest + 1) % pace + pace) % pace;
  for (std::int64_t begin = low - pace; begin < period; begin += pace) {
    for (auto other = by_phase.lower_bound(begin);
         other != by_phase.end() && other->first < begin + length; ++other) {
      if (share_memory(array, other->second.array)) return other->second.owner;
    }
  }
  return std::nullopt;
}

std::optional<std::int32_t> AddressMap::overlap_of_dense(const Footprint& array) const {
  const Range hull = hull_of(array);
  for (auto other = std::make_reverse_iterator(dense_.lower_bound(hull.end));
       other != dense_.rend() && other->second.end > hull.begin; ++other) {
    const Footprint bytes{reinterpret_cast<const void*>(other->first), 1,
                          other->second.end - other->first};
    if (share_memory(array, bytes)) return other->second.owner;
  }
  return std::nullopt;
}

std::optional<std::int32_t> AddressMap::overlap(const Footprint& array) const {
  if (array.size == 0) return std::nullopt;
  if (const auto owner = overlap_of_dense(array)) return owner;
  const Range hull = hull_of(array);
  for (auto family = families_.begin(); family != families_.end();) {
    const int level = family->first.level;
    for (family = families_.lower_bound({level, (hull.begin >> level) - 1, 0});
         family != families_.end() && family->first.level == level &&
         family->first.region <= (hull.end - 1) >> level;
         ++family) {
      if (const auto owner = family->second.overlap(array, family->first.period)) return owner;
    }
    family = families_.lower_bound({level + 1, std::numeric_limits<std::int64_t>::min(), 0});
  }
  return std::nullopt;
}

void AddressMap::insert(const Footprint& array, std::int32_t owner) {
  if (array.size == 0) return;
  const Range hull = hull_of(array);
  if (array.strides == nullptr && !overlap_of_dense(array)) {
    dense_[hull.begin] = {hull.end, owner};
    return;
  }
  const Family::Key key = Family::key_of(array);
  Family& family = families_[key];
  family.by_phase.emplace(hull.begin % key.period, Entry{array, owner});
  family.widest = std::max(family.widest, width_in(array, key.period));
}

void AddressMap::erase(const Footprint& array, std::int32_t owner) {
  if (array.size == 0) return;
  const std::int64_t begin = hull_of(array).begin;
  if (const auto found = dense_.find(begin);
      found != dense_.end() && found->second.owner == owner) {
    dense_.erase(found);
    return;
  }
  const auto family = families_.find(Family::key_of(array));
  if (family == families_.end()) return;
  auto& by_phase = family->second.by_phase;
  const auto [first, last] = by_phase.equal_range(begin % family->first.period);
  const auto found =
      std::find_if(first, last, [&](const auto& each) { return each.second.owner == owner; });
  if (found != last) by_phase.erase(found);
  if (by_phase.empty()) families_.erase(family);
}

}  // namespace fusestep::detail
