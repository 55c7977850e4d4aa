// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/group.hpp>

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// The factor on `lr` for the step that follows `applied` earlier ones.
KOKKOS_INLINE_FUNCTION double schedule_factor(const Schedule& schedule, std::int64_t applied) {
  if (applied < schedule.warmup_steps) {
    return static_cast<double>(applied + 1) / static_cast<double>(schedule.warmup_steps);
  }
  const std::int64_t decayed = applied - schedule.warmup_steps - schedule.stable_steps;
  if (schedule.decay == Decay::constant || decayed < 0) return 1;
  if (applied >= schedule.total_steps) return schedule.final_factor;

  const double done =
      static_cast<double>(decayed) /
      static_cast<double>(schedule.total_steps - schedule.warmup_steps - schedule.stable_steps);
  double left = 1 - done;
  if (schedule.decay == Decay::cosine) left = (1 + Kokkos::cos(Kokkos::numbers::pi * done)) / 2;
  if (schedule.decay == Decay::polynomial) left = Kokkos::pow(left, schedule.power);
  return schedule.final_factor + (1 - schedule.final_factor) * left;
}

}  // namespace fusestep::detail
