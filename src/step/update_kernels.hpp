// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/launch.hpp"
#include "rules/registry.hpp"
#include "rules/schedule.hpp"
#include "step/chunk_update.hpp"
#include "step/tables.hpp"

#include <Kokkos_Core.hpp>

#include <cstddef>
#include <cstdint>

// The kernels that turn a rule's arithmetic into a step. docs/adding-a-rule.md says what a rule
// provides.

namespace fusestep::detail {

/// After the decision: moves each tensor's place in the window, its count and what follows from it.
template <class Rule>
struct PrepareKernel {
  static constexpr const char* label = "FuseStep::Optimizer::prepare";
  Tables tables;
  Range members;
  std::int64_t members_per_item;

  KOKKOS_FUNCTION void operator()(std::int64_t item) const {
    const Call& call = tables.control->call;
    const std::int64_t first = members.begin + item * members_per_item;
    const std::int64_t last = Kokkos::min(first + members_per_item, members.end);
    // Neighbours mostly share a group and a count, and powers cost more than a small tensor does.
    std::int32_t known_group = -1;
    Progress known;
    for (std::int64_t member = first; member < last; ++member) {
      const std::int32_t tensor = tables.members[member];
      Progress& progress = tables.progress[tensor];
      const std::int32_t group = tables.tensors[tensor].group;
      progress.updates =
          call.updates && tables.has_gradient(tensor) && tables.groups[group].has_valid_rate();
      progress.had_own_gradient = tables.has_own_gradient(tensor);
      progress.in_window = progress.had_own_gradient && !call.closes_window;
      if (!progress.updates) continue;

      ++progress.steps;
      if (group != known_group || progress.steps != known.steps) {
        known_group = group;
        known.steps = progress.steps;
        derive(tables.groups[group], known);
      }
      progress.lr = known.lr;
      progress.corrections = known.corrections;
    }
  }

  KOKKOS_FUNCTION void derive(const GroupRecord& group, Progress& progress) const {
    const auto settings = settings_of<typename Rule::Settings>(group);
    const std::int64_t applied_before = tables.control->counters.steps - 1;
    const double lr = group.lr.address != nullptr ? group.lr.value() : settings.lr;
    progress.lr = lr * schedule_factor(group.options.schedule, applied_before);
    if constexpr (requires { &Rule::corrections; }) {
      progress.corrections = Rule::corrections(settings, progress.steps);
    }
  }
};

/// The base of the kernels that take one chunk of a batch per item.
template <class Real>
struct BatchKernel {
  using Arithmetic = Real;
  static constexpr int resident_teams = 3;
  Tables tables;
  std::int64_t first_chunk;
};

/// So much of the weight is added to the gradient.
template <class Step>
KOKKOS_FORCEINLINE_FUNCTION auto gradient_decay_of([[maybe_unused]] const Step& step) {
  if constexpr (requires { step.gradient_decay; }) {
    return step.gradient_decay;
  } else {
    return 0.0F;
  }
}

/// The whole update of an element-wise rule, in one pass.
template <class Rule, class Real>
struct UpdateKernel : BatchKernel<Real> {
  static constexpr const char* label = "FuseStep::Optimizer::update";
  static constexpr int resident_teams = Rule::moment_count <= 2 ? 4 : 3;

  template <class ChunkWalk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const ChunkWalk& chunk_walk,
                                              std::int64_t item) const {
    const Chunk chunk = this->tables.chunks[this->first_chunk + item];
    if (!this->tables.progress[chunk.tensor].updates) return;
    const ChunkUpdate<Rule, Real> work(this->tables, chunk);
    const typename Rule::template Step<Real> step(work.settings, work.corrections);
    const auto streams = work.streams();

    chunk_walk.strips(chunk.count, streams, [&]<class Walk>(const Walk& walk, int offset, int n) {
      auto fetched = work.template fetch<Walk>(offset, n);
      MomentStrips<Walk, Real, Rule::moment_count> strips;
      alignas(64) Real scratch[2][Walk::strip];
      work.load_moments(fetched, offset, n, strips);
      Real* weights = work.weights.widen(fetched.weights, n, scratch[0]);
      const Real* gradients = work.load_gradients(fetched, n, scratch[1]);
      Real factor = work.fine_factor;
      // A loop of its own, so that a rule without such a decay has a shorter chain of operations.
      if (const Real decay = gradient_decay_of(step); decay != 0) {
        Walk::each(n, [&](int i) { scratch[1][i] = gradients[i] * factor + decay * weights[i]; });
        gradients = scratch[1];
        factor = 1;
      }
      Walk::each(n, streams, offset, [&](int i) {
        Real moments[Rule::moment_count];
        strips.get(i, moments);
        weights[i] = step.update(gradients[i] * factor, weights[i], moments);
        strips.set(i, moments);
      });
      work.store_moments(walk, fetched, offset, n, strips);
      work.template store_weights<Walk>(offset, n, weights);
    });
  }
};

template <class Rule>
void launch_prepare(const Device& device, const Tables& tables, const Batch& batch) {
  const std::int64_t per_item = device.walks_as_cpu() ? 256 : 1;
  launch_each(device, divide_up(batch.members.size(), per_item),
              PrepareKernel<Rule>{tables, batch.members, per_item});
}

/// As launch_walk, for a kernel that touches moments. The more teams are resident, the more loads
/// are in flight; but 8-bit codes and doubles need the 128 registers that only two teams leave.
template <class Kernel>
void launch_with_moments(const Device& device, std::int64_t items, bool coded, const Kernel& kernel,
                         const Chunk* chunks) {
  using Real = typename Kernel::Arithmetic;
  constexpr int strip = gpu_access_bytes / sizeof(Real);
  if constexpr (std::is_same_v<Real, double>) {
    launch_walk<TeamShape<strip, strip, 2>>(device, items, kernel, chunks);
  } else if (coded) {
    launch_walk<TeamShape<strip, code_group, 2>>(device, items, kernel, chunks);
  } else {
    launch_walk<TeamShape<strip, strip, Kernel::resident_teams>>(device, items, kernel, chunks);
  }
}

template <template <class, class> class Kernel, class Rule>
void launch_over_batch(const Device& device, const Tables& tables, const Batch& batch) {
  const auto launch = [&](const auto& kernel) {
    launch_with_moments(device, batch.chunks.size(), batch.has_coded_moments, kernel,
                        tables.chunks + batch.chunks.begin);
  };
  if (batch.arithmetic == DataType::float64) {
    launch(Kernel<Rule, double>{{tables, batch.chunks.begin}});
  } else {
    launch(Kernel<Rule, float>{{tables, batch.chunks.begin}});
  }
}

/// All of a RuleKind but the kernels that go over the weights.
template <class Rule>
RuleKind settings_and_state_of_rule() {
  using Settings = typename Rule::Settings;
  return {.name = Settings::rule_name,
          .fields = Rule::fields,
          .lr_offset = offsetof(Settings, lr),
          .moment_count = Rule::moment_count,
          .serves =
              []([[maybe_unused]] const fusestep::Rule& rule) {
                if constexpr (requires { &Rule::serves; }) {
                  return Rule::serves(rule.as<Settings>());
                } else {
                  return true;
                }
              },
          .prepare = &launch_prepare<Rule>};
}

template <class Rule>
RuleKind kind_of_rule() {
  RuleKind kind = settings_and_state_of_rule<Rule>();
  kind.update = &launch_over_batch<UpdateKernel, Rule>;
  return kind;
}

}  // namespace fusestep::detail
