// SPDX-License-Identifier: Apache-2.0
#include "uses/interfaces.hpp"

#include "backend/backend.hpp"
#include "formats/data_type.hpp"

#include <fusestep/fusestep.h>
#include <fusestep/fusestep.hpp>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <variant>

#ifdef FUSESTEP_BENCH_FORTRAN
// These are in interface.f90.
extern "C" {
void* bench_create(int rule_index, const void* rule, const fusestep_group_options*,
                   const fusestep_options*, int tensors, const fusestep_array* const* arrays);
void bench_step(void* optimizer, const fusestep_step_options*);
void bench_destroy(void* optimizer);
}
#endif

namespace bench {
namespace {

namespace detail = fusestep::detail;

/// Gives the use's settings to a rule's struct of either language.
template <class Settings>
Settings tuned(Settings settings, const Use& use) {
  settings.lr = use_rate;
  settings.weight_decay = use_decay;
  if constexpr (requires { settings.momentum; }) settings.momentum = 0.9;
  if constexpr (requires { settings.amsgrad; }) {
    settings.amsgrad = use.rule == "amsgrad";
    settings.decoupled_decay = use.rule != "adam_l2";
    if (use.rule == "tiny_eps") settings.eps = use_tiny_eps;
  }
  return settings;
}

template <class Rule, class Adam, class Lion, class Sgd, class Lamb, class ScheduleFree>
Rule rule_of(const Use& use, Adam adam, Lion lion, Sgd sgd, Lamb lamb, ScheduleFree schedule_free) {
  if (use.rule == "lion") return tuned(lion, use);
  if (use.rule == "sgd") return tuned(sgd, use);
  if (use.rule == "lamb") return tuned(lamb, use);
  if (use.rule == "schedule_free") return tuned(schedule_free, use);
  return tuned(adam, use);
}

fusestep::AnyView view_of(const std::optional<Array>& array) {
  if (!array) return {};
  detail::ViewRecord record = detail::record_of(Kokkos::View<float***>());
  record.data = array->data;
  record.type = array->type;
  std::ranges::copy(array->shape, record.extents.begin());
  std::ranges::copy(array->strides, record.strides.begin());
  if (array->is_complex) record.split_complex();
  return fusestep::AnyView(record);
}

Work through_cpp(const Problem& problem) {
  const Use& use = problem.use;
  fusestep::GroupOptions in_group{.master = use.master, .moments = use.moments};
  if (use.has_group_bounds) in_group.lower_bound = -(in_group.upper_bound = use_bound);
  if (use.averages) in_group.average.emplace();
  fusestep::Group group(
      "all",
      rule_of<fusestep::Rule>(use, fusestep::Adam{}, fusestep::Lion{}, fusestep::Sgd{},
                              fusestep::Lamb{}, fusestep::ScheduleFree{}),
      in_group);
  for (std::size_t k = 0; const Tensor& tensor : problem.tensors) {
    group.add(Model::name_of(k++), view_of(tensor[0]), view_of(tensor[1]),
              {.lower_bound = view_of(tensor[2]),
               .upper_bound = view_of(tensor[3]),
               .step_factor = view_of(tensor[4])});
  }
  fusestep::Options options{.accumulation = {.calls = use.calls}};
  if (use.clips) options.clip_norm = 1;
  if (use.scales_loss) options.loss_scaling = {.initial = use_loss_scale};
  const fusestep::StepOptions in_step{.tensor_norms = use.takes_norms,
                                      .zero_grad = use.zeroes_gradients};
  return [in_step, optimizer = std::make_shared<fusestep::Optimizer>(
                       Space{}, std::vector{group}, options)] { optimizer->step(in_step); };
}

void check(fusestep_status status) {
  if (status != FUSESTEP_OK) throw std::runtime_error(fusestep_last_error());
}

/// A problem in C's structs, which are Fortran's too.
struct InC {
  using Rule = std::variant<fusestep_adam, fusestep_lion, fusestep_sgd, fusestep_lamb,
                            fusestep_schedule_free>;
  Rule rule;
  fusestep_group_options in_group = fusestep_default_group_options();
  fusestep_options options = fusestep_default_options();
  fusestep_step_options in_step = fusestep_default_step_options();
  std::vector<std::unique_ptr<fusestep_array>> owners;
  std::vector<const fusestep_array*> arrays;  ///< five for each tensor

  explicit InC(const Problem& problem)
      : rule(rule_of<Rule>(problem.use, fusestep_default_adam(), fusestep_default_lion(),
                           fusestep_default_sgd(), fusestep_default_lamb(),
                           fusestep_default_schedule_free())) {
    const Use& use = problem.use;
    in_group.master = static_cast<int>(use.master);
    in_group.moments = static_cast<int>(use.moments);
    if (use.has_group_bounds) in_group.lower_bound = -(in_group.upper_bound = use_bound);
    in_group.average = use.averages;
    options.on_device = detail::backend::has_device;
    options.accumulation_calls = use.calls;
    if (use.clips) options.clip_norm = 1;
    options.loss_scaling = use.scales_loss;
    options.loss_scaling_initial = use_loss_scale;
    in_step.tensor_norms = use.takes_norms;
    in_step.zero_grad = use.zeroes_gradients;
    for (const Tensor& tensor : problem.tensors) {
      for (const std::optional<Array>& array : tensor)
        arrays.push_back(array ? describe(*array) : nullptr);
    }
  }

  [[nodiscard]] const void* settings() const {
    return std::visit([](const auto& each) -> const void* { return &each; }, rule);
  }

 private:
  const fusestep_array* describe(const Array& array) {
    fusestep_array& described = *owners.emplace_back(std::make_unique<fusestep_array>());
    described.data = array.data;
    described.type = array.is_complex                   ? FUSESTEP_COMPLEX64
                     : array.type == DataType::float64  ? FUSESTEP_FLOAT64
                     : array.type == DataType::float16  ? FUSESTEP_FLOAT16
                     : array.type == DataType::bfloat16 ? FUSESTEP_BFLOAT16
                     : array.type == DataType::uint8    ? FUSESTEP_BOOL
                                                        : FUSESTEP_FLOAT32;
    described.rank = 3;
    described.on_device = detail::backend::has_device;
    std::ranges::copy(array.shape, std::begin(described.shape));
    check(fusestep_set_strides(&described, array.strides.data()));
    return &described;
  }
};

Work through_c(const Problem& problem) {
  const InC given(problem);
  fusestep_group* group = nullptr;
  check(fusestep_group_create(&group, "all", given.settings(), &given.in_group));
  for (std::size_t k = 0; k < problem.tensors.size(); ++k) {
    const fusestep_array* const* arrays = &given.arrays[k * array_roles.size()];
    fusestep_tensor_options options = fusestep_default_tensor_options();
    options.lower_bound = arrays[2];
    options.upper_bound = arrays[3];
    options.step_factor = arrays[4];
    check(fusestep_group_add(group, Model::name_of(k).c_str(), arrays[0], arrays[1], &options));
  }
  fusestep_optimizer* handle = nullptr;
  check(fusestep_create(&handle, &group, 1, &given.options, nullptr));
  fusestep_group_destroy(group);
  return [optimizer = std::shared_ptr<fusestep_optimizer>(handle, &fusestep_destroy),
          in_step = given.in_step] { check(fusestep_step(optimizer.get(), &in_step)); };
}

#ifdef FUSESTEP_BENCH_FORTRAN
Work through_fortran(const Problem& problem) {
  if (detail::is_16_bit_float(problem.use.type)) return {};
  const InC given(problem);
  const std::shared_ptr<void> optimizer(
      bench_create(static_cast<int>(given.rule.index()), given.settings(), &given.in_group,
                   &given.options, static_cast<int>(problem.tensors.size()), given.arrays.data()),
      &bench_destroy);
  return [optimizer, in_step = given.in_step] { bench_step(optimizer.get(), &in_step); };
}
#endif

}  // namespace

std::vector<Interface> compiled_interfaces() {
  std::vector<Interface> all{{"C++", &through_cpp}, {"C", &through_c}};
#ifdef FUSESTEP_BENCH_FORTRAN
  all.push_back({"Fortran", &through_fortran});
#endif
  return all;
}

}  // namespace bench
