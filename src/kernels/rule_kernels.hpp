// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/launch.hpp"
#include "../rules/declaration.hpp"
#include "../rules/schedule.hpp"
#include "average.hpp"
#include "chunk_update.hpp"
#include "row_update.hpp"
#include "rule_kind.hpp"
#include "tables.hpp"
#include "zero_gradient.hpp"

#include <Kokkos_Core.hpp>

#include <cstddef>
#include <cstdint>
#include <new>

// What the kernels of all families of rules share.

namespace fusestep::detail {

/// After the decision: moves each tensor's place in the window and its count, and forms its Step.
template <class Rule, class Real>
struct PrepareKernel {
  static constexpr const char* label = "FuseStep::Optimizer::prepare";
  using Step = StepOf<Rule, Real>;
  Tables tables;
  Range members;
  std::int64_t members_per_item;

  KOKKOS_FUNCTION void operator()(std::int64_t item) const {
    const Call& call = tables.control->call;
    const std::int64_t first = members.begin + item * members_per_item;
    const std::int64_t last = Kokkos::min(first + members_per_item, members.end);
    // Neighbouring tensors mostly share a group and a step count, and then a Step is copied.
    // Computing its powers would cost more than a small tensor's update.
    std::int32_t latest[2] = {-1, -1};  // the tensors without and with decay
    for (std::int64_t member = first; member < last; ++member) {
      const std::int32_t tensor = tables.members[member];
      const TensorRecord& record = tables.tensors[tensor];
      Progress& progress = tables.progress[tensor];
      progress.updates = call.updates && tables.has_gradient(tensor) && !record.awaits_state &&
                         tables.groups[record.group].has_valid_rate();
      progress.had_own_gradient = tables.has_own_gradient(tensor);
      progress.in_window = progress.had_own_gradient && !call.closes_window;
      if (!progress.updates) continue;

      if (++progress.steps == 1) progress.noise_key = 0;
      progress.starting = progress.following;
      progress.following = 0;
      std::int32_t& alike = record.decays ? latest[1] : latest[0];
      if (alike >= 0 && tables.tensors[alike].group == record.group &&
          tables.progress[alike].steps == progress.steps) {
        new (tables.step_of<Step>(tensor)) Step(*tables.step_of<Step>(alike));
      } else {
        new (tables.step_of<Step>(tensor)) Step(settings_for(record), progress.steps);
        alike = tensor;
      }
    }
  }

  /// Returns the group's settings, with this step's rate and this tensor's decay.
  [[nodiscard]] KOKKOS_FUNCTION Rule settings_for(const TensorRecord& tensor) const {
    const GroupRecord& group = tables.groups[tensor.group];
    // The bytes hold a copy of a Rule. A GPU's memcpy would read them one at a time.
    Rule settings = *reinterpret_cast<const Rule*>(&group.settings);
    if (group.lr.address != nullptr) settings.lr = group.lr.value();
    settings.lr *= schedule_factor(group.options.schedule, tables.control->counters.steps - 1);
    if (!tensor.decays) settings.weight_decay = 0;
    return settings;
  }
};

template <class Rule>
void launch_prepare(const Device& device, const Tables& tables, const Batch& batch) {
  const std::int64_t per_item = device.walks_as_cpu() ? 256 : 1;
  with_arithmetic(batch.arithmetic, [&](auto real) {
    launch_each(device, divide_up(batch.members.size(), per_item),
                PrepareKernel<Rule, decltype(real)>{tables, batch.members, per_item});
  });
}

/// The base of the kernels that take one chunk of a batch per item.
template <class Real>
struct BatchKernel {
  using Arithmetic = Real;
  static constexpr int resident_teams = 3;
  Tables tables;
  std::int64_t first_chunk;
};

template <int strip, int span, int regular_teams, int irregular_teams, class Kernel>
void launch_for_streams(const Device& device, std::int64_t items, const Kernel& kernel,
                        const Chunk* chunks = nullptr, std::int64_t most_threads = INT_MAX) {
  using Regular = TeamShape<strip, span, regular_teams, StreamKinds::regular>;
  using Irregular = TeamShape<strip, span, irregular_teams, StreamKinds::irregular>;
  if (kernel.tables.is_regular != 0)
    return launch_walk<Regular>(device, items, kernel, chunks, most_threads);
  launch_walk<Irregular>(device, items, kernel, chunks, most_threads);
}

/// As launch_walk, for a kernel that touches state. The more teams are resident, the more loads
/// are in flight; but 8-bit codes and doubles need the 128 registers that only two teams leave, and
/// more than three arrays of them need all 255.
template <class Rule, class Kernel>
void launch_with_state(const Device& device, std::int64_t items, bool coded, const Kernel& kernel,
                       const Chunk* chunks, std::int64_t most_threads = INT_MAX) {
  using Real = typename Kernel::Arithmetic;
  constexpr int strip = gpu_access_bytes / sizeof(Real);
  constexpr int few_teams = state_count<Rule> <= 3 ? 2 : 1;
  if constexpr (std::is_same_v<Real, double>) {
    launch_for_streams<strip, strip, few_teams, few_teams>(device, items, kernel, chunks,
                                                           most_threads);
  } else if (coded) {
    launch_for_streams<strip, code_group, few_teams, few_teams>(device, items, kernel, chunks,
                                                                most_threads);
  } else {
    launch_for_streams<strip, strip, Kernel::resident_teams, few_teams>(device, items, kernel,
                                                                        chunks, most_threads);
  }
}

template <template <class, class> class Kernel, class Rule>
void launch_over_batch(const Device& device, const Tables& tables, const Batch& batch) {
  with_arithmetic(batch.arithmetic, [&](auto real) {
    launch_with_state<Rule>(device, batch.chunks.size(), batch.has_coded_moments,
                            Kernel<Rule, decltype(real)>{{tables, batch.chunks.begin}},
                            tables.chunks + batch.chunks.begin);
  });
}

template <class Rule>
double tiny_gradient_of([[maybe_unused]] const SettingsBytes& bytes) {
  if constexpr (requires { &Rule::tiny_gradient; }) {
    return Rule::tiny_gradient(*reinterpret_cast<const Rule*>(&bytes));
  } else {
    return 0;
  }
}

/// The rule's kind, with those of the kernels that its family has.
template <class Rule>
RuleKind kind_with(RuleKind::Launch find_directions, RuleKind::Launch update,
                   RuleKind::MatrixLaunch update_matrices = nullptr) {
  static constexpr auto fields = Rule::settings();
  constexpr std::size_t step_bytes =
      std::max(sizeof(StepOf<Rule, float>), sizeof(StepOf<Rule, double>));
  return {Rule::rule_name,
          fields,
          Rule::state,
          offsetof(Rule, lr),
          round_up(step_bytes, alignof(double)),
          &launch_prepare<Rule>,
          find_directions,
          update,
          update_matrices,
          &tiny_gradient_of<Rule>};
}

}  // namespace fusestep::detail
