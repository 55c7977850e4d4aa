// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/launch.hpp"
#include "../rules/declaration.hpp"
#include "bundle_formats.hpp"
#include "rule_kind.hpp"
#include "sweep.hpp"
#include "tensor_kernels.hpp"

#include <Kokkos_Core.hpp>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

// Compiles a rule's kernels from its declaration, and hides their types in a RuleKind.

namespace fusestep::detail {

template <int strip, int span, int regular_teams, int irregular_teams, class Kernel>
void launch_for_feeds(const Device& device, const Batch& batch, const Kernel& kernel) {
  const Chunk* chunks = kernel.tables.chunks.data + batch.chunks.begin;
  // A cell finds its row and its column by strides.
  if constexpr (Kernel::Traits::line_arrays == 0) {
    using Regular = TeamShape<strip, span, regular_teams, FeedKinds::regular>;
    launch_walk<Regular>(device, batch.chunks.size(), kernel, chunks);
    if (kernel.tables.all_are_regular != 0 || device.walks_as_cpu()) return;
  }
  // These load element by element, so a shorter strip costs little, and saves registers.
  using Traits = typename Kernel::Traits;
  constexpr bool is_crowded = Traits::sums == 0 && (Traits::applies_limits || Traits::count > 2);
  constexpr int length = is_crowded ? 2 : strip;
  using Irregular =
      TeamShape<length, span == strip ? length : span, irregular_teams, FeedKinds::irregular>;
  launch_walk<Irregular>(device, batch.chunks.size(), kernel, chunks);
}

/// The more teams are resident on a GPU, the more loads are in flight. But 8-bit codes and doubles
/// need the 128 registers that only two teams leave, and more than three arrays of them need all
/// 255.
template <class Form, class Each, class FixedFormats, class Real>
void launch_sweep_in(const Device& device, const Tables& tables, const Batch& batch) {
  using Traits = SweepTraits<Form, Each, Real>;
  const SweepKernel<Form, Each, Real, FixedFormats> kernel{tables, batch.chunks.begin,
                                                           batch.workspace, batch.lead};
  constexpr int strip = gpu_access_bytes / sizeof(Real);
  constexpr int few_teams = Traits::count <= 3 ? 2 : 1;
  // With four teams on gfx90a, a sweep with two arrays of state would spill registers.
  constexpr int lean_arrays = backend::kind == backend::Kind::hip ? 1 : 2;
  constexpr bool is_lean = Traits::count <= lean_arrays && Traits::sums == 0 &&
                           !Traits::applies_limits && !Traits::uses_workspace;
  constexpr int teams = is_lean ? 4 : Traits::count <= 3 ? 3 : 2;
  if constexpr (std::is_same_v<Real, double>) {
    launch_for_feeds<strip, strip, few_teams, few_teams>(device, batch, kernel);
  } else {
    if constexpr (Traits::count > 0) {
      if (batch.has_coded_moments)
        return launch_for_feeds<strip, code_group, few_teams, few_teams>(device, batch, kernel);
    }
    launch_for_feeds<strip, strip, teams, few_teams>(device, batch, kernel);
  }
}

template <class Form, class Each, class FixedFormats>
void launch_apply(const Device& device, const Tables& tables, const Batch& batch) {
  with_arithmetic(batch.arithmetic, [&](auto real) {
    using Real = decltype(real);
    if constexpr (is_line(Each::pass.over)) {
      launch_walk(
          device, batch.members.size(),
          LineKernel<Form, Each, Real>{tables, batch.members.begin, batch.totals, batch.line_sums});
    } else {
      launch_sweep_in<Form, Each, FixedFormats, Real>(device, tables, batch);
    }
  });
}

template <class Form, class Each>
void launch_finish(const Device& device, const Tables& tables, const Batch& batch) {
  with_arithmetic(batch.arithmetic, [&](auto real) {
    launch_each(
        device, batch.members.size(),
        FinishKernel<Form, Each, decltype(real)>{tables, batch.members.begin, batch.totals});
  });
}

// Not named Rule, because nvcc would then drop the qualifier of fusestep::Rule.
template <class Settings, class Each>
const MatrixKind* matrix_kind() {
  if constexpr (IsMatrixPass<Each>) {
    static constexpr MatrixKind kind{
        [](const Device& device, DataType arithmetic, const MatrixBatch& batch) {
          const auto& rule = *static_cast<const Settings*>(batch.settings);
          if (arithmetic == DataType::float64)
            return Each::template on_matrices<double>(device, rule, batch);
          Each::template on_matrices<float>(device, rule, batch);
        },
        [](DataType arithmetic, std::int64_t rows, std::int64_t columns) {
          if (arithmetic == DataType::float64)
            return Each::template scratch_bytes<double>(rows, columns);
          return Each::template scratch_bytes<float>(rows, columns);
        },
        [](const SettingsBytes& bytes) {
          return Each::max_block_size(*reinterpret_cast<const Settings*>(&bytes));
        },
        &Each::cost, Each::waits_for_device};
    return &kind;
  } else {
    return nullptr;
  }
}

template <class Settings, class Form>
void launch_prepare(const Device& device, const Tables& tables, const Batch& batch) {
  const std::int64_t per_item = device.walks_as_cpu() ? 256 : 1;
  with_arithmetic(batch.arithmetic, [&](auto real) {
    launch_each(
        device, divide_up(batch.members.size(), per_item),
        PrepareKernel<Settings, StepOf<Form, decltype(real)>>{tables, batch.members, per_item});
  });
}

template <class Settings, class Form>
void launch_evaluate(const Device& device, const Tables& tables, const Batch& batch) {
  with_arithmetic(batch.arithmetic, [&](auto real) {
    launch_each(device, batch.members.size(),
                RecallStepKernel<Settings, Form, StepOf<Form, decltype(real)>>{
                    tables, batch.members.begin});
  });
  launch_apply<Form, typename Form::Evaluate, FormatList<>>(device, tables, batch);
}

template <class Settings, class Form, class Each, class FixedFormats>
constexpr PassKind pass_kind() {
  PassKind kind{pass_of<Each>};
  if constexpr (IsMatrixPass<Each>) {
    kind.is_on_matrices = true;
  } else {
    if constexpr (Each::pass.over != Extent::number)
      kind.apply = &launch_apply<Form, Each, FixedFormats>;
    if constexpr (HasFinish<Each, StepOf<Form, float>>) kind.finish = &launch_finish<Form, Each>;
  }
  return kind;
}

template <class Form>
concept HasOwnAverage = extras_of<typename Form::Evaluate>.evaluates;

template <class Settings, class Form, class FixedFormats, class... Each>
RuleForm form_with(Passes<Each...> /*all*/) {
  static constexpr std::array passes{pass_kind<Settings, Form, Each, FixedFormats>()...};
  constexpr std::size_t step_bytes =
      std::max(sizeof(StepOf<Form, float>), sizeof(StepOf<Form, double>));
  RuleForm form{
      .state = Form::state,
      .step_bytes = round_up(step_bytes, alignof(double)),
      .prepare = &launch_prepare<Settings, Form>,
      .passes = passes,
      .has_trust_ratio = requires { Form::has_trust_ratio; },
      .has_lines = (arrays_over<Form, Extent::rows> | arrays_over<Form, Extent::columns>) != 0 ||
                   (pass_of<Each>.sums_lines || ...)};
  for (const MatrixKind* kind : {matrix_kind<Settings, Each>()...}) {
    if (kind != nullptr) form.matrices = kind;
  }
  form.needs_shape = form.has_lines || form.matrices != nullptr ||
                     (HasFinish<Each, StepOf<Form, float>, Whole> || ...);
  if constexpr (HasOwnAverage<Form>) form.evaluate = &launch_evaluate<Settings, Form>;
  return form;
}

template <class Settings, class FixedFormats, class... Each>
const RuleForm& form_for([[maybe_unused]] const SettingsBytes& bytes,
                         [[maybe_unused]] const TensorShape& shape) {
  static const std::array forms{form_with<Settings, Each, FixedFormats>(passes_of<Each>())...};
  int index = 0;
  if constexpr (ChoosesForm<Settings>)
    index = reinterpret_cast<const Settings*>(&bytes)->form(shape);
  if (index >= 0 && index < std::ssize(forms)) return forms.at(index);
  throw Error("the rule " + std::string(Settings::rule_name) + " chose form " +
              std::to_string(index) + ", expected 0 to " + std::to_string(forms.size() - 1));
}

template <class Settings>
double tiny_gradient_of([[maybe_unused]] const SettingsBytes& bytes) {
  if constexpr (requires { &Settings::tiny_gradient; }) {
    return Settings::tiny_gradient(*reinterpret_cast<const Settings*>(&bytes));
  } else {
    return 0;
  }
}

template <class Settings, class FixedFormats, class... Each>
RuleKind kind_with(Forms<Each...> /*all*/) {
  static constexpr auto fields = Settings::settings();
  RuleKind kind{Settings::rule_name,         fields,
                offsetof(Settings, lr),      &form_for<Settings, FixedFormats, Each...>,
                &tiny_gradient_of<Settings>, (HasOwnAverage<Each> || ...)};
  if constexpr (requires { &Settings::former_settings; })
    kind.former_settings = &Settings::former_settings;
  return kind;
}

/// `FixedFormats` are those for which a CPU gets a loop over bundles of their own.
template <class Settings, class FixedFormats = OwnRuleFormats>
const RuleKind* kind_for() {
  if constexpr (Searches<Settings>) {
    static constexpr auto fields = Settings::settings();
    static const RuleKind kind{.name = Settings::rule_name,
                               .fields = fields,
                               .form_for = &form_for_search,
                               .tiny_gradient = &tiny_gradient_of<Settings>,
                               .search = [](const SettingsBytes& bytes) {
                                 return reinterpret_cast<const Settings*>(&bytes)->search();
                               }};
    return &kind;
  } else if constexpr (is_well_declared<Settings>(forms_of<Settings>())) {
    static const RuleKind kind = kind_with<Settings, FixedFormats>(forms_of<Settings>());
    return &kind;
  } else {
    return nullptr;  // a static_assert has already reported the mistake
  }
}

}  // namespace fusestep::detail
