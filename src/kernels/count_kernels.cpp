// SPDX-License-Identifier: Apache-2.0
#include "device/launch.hpp"
#include "kernels/kernels.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {
namespace {

/// Lets a walk's `add_up` take a maximum.
struct LargestCount {
  std::int64_t count = 0;

  KOKKOS_FUNCTION LargestCount& operator+=(const LargestCount& other) {
    if (other.count > count) count = other.count;
    return *this;
  }
};

struct ShowCountsKernel {
  static constexpr const char* label = "FuseStep::Optimizer::show_counts";
  Progress* progress;
  ShownCounts counts;
  std::int64_t takes_edits;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    GroupCount& group = counts.of_groups[item];
    const std::int64_t given = group.shown != nullptr ? *group.shown : group.largest;
    const bool sets_all = takes_edits != 0 && given != group.largest && given >= 0;
    const auto show = [&](std::int64_t member) {
      const std::int64_t tensor = group.tensors.begin + member;
      std::int64_t& steps = progress[tensor].steps;
      if (sets_all) steps = given;
      show_count(counts.of_tensors[tensor], takes_edits != 0 && !sets_all, steps);
      return LargestCount{steps};
    };
    const std::int64_t members = group.tensors.end - group.tensors.begin;
    walk.add_up(members, show, [&](const LargestCount& largest) {
      group.largest = members == 0 ? given : largest.count;
      if (group.shown != nullptr) *group.shown = group.largest;
    });
  }

  /// A float cannot hold every count above 2^24. So the shown value counts as an edit only if it
  /// differs from the exact count rounded to its type.
  KOKKOS_FUNCTION static void show_count(DeviceScalar shown, bool takes_edit, std::int64_t& steps) {
    if (shown.address == nullptr) return;
    const bool is_float = static_cast<DataType>(shown.type) == DataType::float32;
    const double rounded =
        is_float ? double{static_cast<float>(steps)} : static_cast<double>(steps);
    const double value = shown.value();
    if (takes_edit && value != rounded && value >= 0 && value <= 0x1p62) {
      steps = static_cast<std::int64_t>(value);
    }
    shown.set(static_cast<double>(steps));
  }
};

}  // namespace

void launch_show_counts(const Device& device, Progress* progress, const ShownCounts& counts,
                        bool takes_edits) {
  // On a CPU, waking the other threads would take longer than the work.
  launch_walk(device, counts.groups, ShowCountsKernel{progress, counts, takes_edits ? 1 : 0},
              nullptr, 1);
}

}  // namespace fusestep::detail
