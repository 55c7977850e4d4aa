// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../formats/feeds.hpp"

#include <concepts>
#include <cstdint>

namespace fusestep::detail {

/// How a kernel goes over a chunk, whether as one CPU thread or as a GPU's team. CpuWalk describes
/// the members. `Body` stands for each of a kernel's lambdas.
template <class Walk, class Body = int>
concept IsWalk = requires(const Walk walk, int n, float* numbers, double* totals, Feeds<1> feeds,
                          Body body, typename Walk::PartialSum squares) {
  { Walk::is_one_thread } -> std::convertible_to<bool>;
  { Walk::has_float16 } -> std::convertible_to<bool>;
  { Walk::is_avx512 } -> std::convertible_to<bool>;
  { Walk::moves_in_step } -> std::convertible_to<bool>;
  { Walk::takes_irregular } -> std::convertible_to<bool>;
  requires Walk::span % Walk::strip == 0;
  walk.template of<double>();

  walk.strips(n, body);
  walk.strips(n, feeds, body);
  walk.template sum_strips<1>(n, feeds, totals, body);
  walk.add_up(std::int64_t{n}, body, body);
  walk.template fold<int>(n, body);
  walk.once(body);
  Walk::each(n, body);
  Walk::each_into_total(n, body);
  Walk::each(n, feeds, n, body);

  { Walk::read(numbers, n) } -> std::same_as<typename Walk::template Pack<float>>;
  Walk::template as<std::uint16_t>(Walk::read(numbers, n));
  { Walk::borrow(Walk::read(numbers, n), numbers) } -> std::same_as<float*>;
  Walk::write(numbers, n, body);
  Walk::put(numbers, n, numbers);

  squares.add(numbers, n);
  { squares.total() } -> std::same_as<double>;
};

}  // namespace fusestep::detail
