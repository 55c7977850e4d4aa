// SPDX-License-Identifier: Apache-2.0
// The functions of fusestep.h that stand for Optimizer's members.

#include "bindings/c/arrays.hpp"
#include "bindings/c/calls.hpp"
#include "bindings/c/settings.hpp"

#include <algorithm>
#include <iterator>
#include <optional>
#include <string>
#include <vector>

using namespace fusestep;
using namespace fusestep::detail;

namespace {

/// `step`, `measure` or `close_window`.
fusestep_status take_step(fusestep_optimizer* optimizer,
                          void (Optimizer::*step)(const StepOptions&),
                          const fusestep_step_options* options) {
  return guarded([&] {
    CallersOptimizer& own = all_optimizers().at(optimizer);
    PlacedOptimizer& placed = own.optimizer;
    StepOptions settings;
    const auto prepare = [&] {
      refuse_freed(own.unused);
      own.unused.clear();
      const fusestep_step_options caller = checked(options);
      settings = from_c<StepOptions>(options);
      settings.loss_scale = view_of(caller.loss_scale, "loss_scale");
      settings.overflow = view_of(caller.overflow, "overflow");
      if (caller.loss != fusestep_default_step_options().loss) settings.loss = caller.loss;
      std::optional<backend::Stream> stream;
      if (caller.stream != 0) stream = static_cast<backend::Stream>(caller.stream);
      placed.use_stream(stream);
    };
    raising_on_all(prepare, [&](const char* text) {
      const bool closes = step == &Optimizer::close_window || settings.last_in_window;
      if (placed.step_is_collective(closes)) placed.announce_error(text);
    });
    placed.call(step, settings);
  });
}

Binding binding_of(const char* tensor, const fusestep_array* weight,
                   const fusestep_array* gradient) {
  return {given(tensor, "the tensor's name"), view_of(weight, tensor, "the weight"),
          view_of(gradient, tensor, "the gradient")};
}

}  // namespace

fusestep_status fusestep_step(fusestep_optimizer* optimizer, const fusestep_step_options* options) {
  return take_step(optimizer, &Optimizer::step, options);
}

fusestep_status fusestep_measure(fusestep_optimizer* optimizer,
                                 const fusestep_step_options* options) {
  return take_step(optimizer, &Optimizer::measure, options);
}

fusestep_status fusestep_close_window(fusestep_optimizer* optimizer,
                                      const fusestep_step_options* options) {
  return take_step(optimizer, &Optimizer::close_window, options);
}

fusestep_status fusestep_apply(fusestep_optimizer* optimizer, const double* gradient_norm,
                               bool veto) {
  return guarded(optimizer, [&](Optimizer& self) {
    ApplyOptions options{.veto = veto};
    if (gradient_norm != nullptr) options.gradient_norm = *gradient_norm;
    self.apply(options);
  });
}

fusestep_status fusestep_set_next_step(fusestep_optimizer* optimizer, double gradient_multiplier,
                                       bool last_in_window) {
  return guarded(optimizer, [&](Optimizer& self) {
    self.set_next_step({gradient_multiplier, last_in_window});
  });
}

fusestep_status fusestep_zero_grad(fusestep_optimizer* optimizer) {
  return guarded(optimizer, [&](Optimizer& self) { self.zero_grad(); });
}

fusestep_status fusestep_wait(fusestep_optimizer* optimizer) {
  return guarded(optimizer, [](Optimizer& self) {
    self.wait_for_weights();
    self.impl_engine().state.device.wait("FuseStep::wait");
  });
}

fusestep_status fusestep_get_report(fusestep_optimizer* optimizer, fusestep_report* report) {
  return guarded(optimizer,
                 [&](Optimizer& self) { to_c(self.report(), given(report, "the report")); });
}

fusestep_status fusestep_get_tensor_norms(fusestep_optimizer* optimizer, const char* tensor,
                                          fusestep_tensor_norms* norms) {
  return guarded(optimizer, [&](Optimizer& self) {
    const Engine& engine = self.impl_engine();
    const auto index = static_cast<std::int64_t>(
        engine.state.list.find_tensor(given(tensor, "the tensor's name")));
    const auto found = engine.updater.read_norms(engine.state, {.begin = index, .end = index + 1});
    if (found.empty()) {
      throw Error(
          "the latest step took no norms, expected one with tensor_norms that closed its window");
    }
    to_c(found.front(), given(norms, "the place for the norms"));
  });
}

fusestep_status fusestep_get_trust_ratio(fusestep_optimizer* optimizer, const char* tensor,
                                         fusestep_trust_ratio* ratio) {
  return guarded(optimizer, [&](Optimizer& self) {
    const std::vector<TrustRatio> all = self.report().trust_ratios;
    const auto found =
        std::ranges::find(all, given(tensor, "the tensor's name"), &TrustRatio::tensor);
    if (found == all.end())
      throw Error("the optimizer has no tensor " + quote(tensor) + " with a trust ratio");
    to_c(*found, given(ratio, "the place for the ratio"));
  });
}

fusestep_status fusestep_get_text(fusestep_optimizer* optimizer, int list, size_t index,
                                  const char** text) {
  return guarded(optimizer, [&](Optimizer& self) {
    check_number("", "the list", std::int64_t{list},
                 {0, FUSESTEP_TEXT_FROM_FIRST_RANK, "a FUSESTEP_TEXT_ constant"});
    std::vector<std::string>& texts = all_optimizers().at(optimizer).texts[list];
    if (list == FUSESTEP_TEXT_NON_FINITE_TENSOR) {
      texts.clear();
      if (const auto name = self.report().non_finite_tensor) texts.push_back(*name);
    }
    *given(text, "the place for the text") = index < texts.size() ? texts[index].c_str() : nullptr;
  });
}

fusestep_status fusestep_gradients_ready(fusestep_optimizer* optimizer, const char* const* tensors,
                                         size_t tensor_count) {
  return guarded(optimizer,
                 [&](Optimizer& self) { self.gradients_ready(names_in(tensors, tensor_count)); });
}

fusestep_status fusestep_wait_for_weights(fusestep_optimizer* optimizer, const char* const* tensors,
                                          size_t tensor_count) {
  return guarded(optimizer, [&](Optimizer& self) {
    if (tensors == nullptr) return self.wait_for_weights();
    self.wait_for_weights(names_in(tensors, tensor_count));
  });
}

fusestep_status fusestep_add_group(fusestep_optimizer* optimizer, const fusestep_group* group) {
  return collective(optimizer, [&](Optimizer& self) {
    const CallersGroup& added = all_groups().at(group);
    refuse_freed(added.arrays);
    self.add_group(added.group);
    std::ranges::copy(added.arrays, std::back_inserter(all_optimizers().at(optimizer).unused));
  });
}

fusestep_status fusestep_set_has_gradient(fusestep_optimizer* optimizer, const char* tensor,
                                          bool has_gradient) {
  return guarded(optimizer, [&](Optimizer& self) {
    self.set_has_gradient(given(tensor, "the tensor's name"), has_gradient);
    all_optimizers().at(optimizer).unused.clear();  // the caller may free that gradient
  });
}

fusestep_status fusestep_rebind(fusestep_optimizer* optimizer, const char* tensor,
                                const fusestep_array* weight, const fusestep_array* gradient) {
  return fusestep_rebind_several(optimizer, &tensor, &weight, &gradient, 1);
}

fusestep_status fusestep_rebind_several(fusestep_optimizer* optimizer, const char* const* tensors,
                                        const fusestep_array* const* weights,
                                        const fusestep_array* const* gradients,
                                        size_t tensor_count) {
  return guarded(optimizer, [&](Optimizer& self) {
    std::vector<Binding> bindings;
    for (const std::string& name : names_in(tensors, tensor_count)) {
      const std::size_t k = bindings.size();
      bindings.push_back(binding_of(name.c_str(), weights == nullptr ? nullptr : weights[k],
                                    gradients == nullptr ? nullptr : gradients[k]));
    }
    self.rebind(bindings);
    all_optimizers().at(optimizer).unused.clear();  // the caller may free the old arrays
  });
}

fusestep_status fusestep_get_rule(fusestep_optimizer* optimizer, const char* group, void* rule) {
  return guarded(optimizer, [&](Optimizer& self) {
    rule_to_c(self.rule(given(group, "the group's name")), given(rule, "the rule"));
  });
}

fusestep_status fusestep_get_group_options(fusestep_optimizer* optimizer, const char* group,
                                           fusestep_group_options* options) {
  return guarded(optimizer, [&](Optimizer& self) {
    to_c(self.group_options(given(group, "the group's name")),
         given(options, "the place for the options"));
  });
}

fusestep_status fusestep_get_scheduled_learning_rate(fusestep_optimizer* optimizer,
                                                     const char* group, double* lr) {
  return guarded(optimizer, [&](Optimizer& self) {
    *given(lr, "the place for the rate") =
        self.scheduled_learning_rate(given(group, "the group's name"));
  });
}

fusestep_status fusestep_set_group_options(fusestep_optimizer* optimizer, const char* group,
                                           const fusestep_group_options* options) {
  return collective(optimizer, [&](Optimizer& self) {
    self.set_group_options(given(group, "the group's name"), from_c<GroupOptions>(options));
  });
}

fusestep_status fusestep_set_rule(fusestep_optimizer* optimizer, const char* group,
                                  const void* rule) {
  return collective(optimizer, [&](Optimizer& self) {
    self.set_rule(given(group, "the group's name"), rule_from_c(given(rule, "the rule")));
  });
}

fusestep_status fusestep_set_learning_rate(fusestep_optimizer* optimizer, const char* group,
                                           double lr) {
  return collective(optimizer, [&](Optimizer& self) {
    self.set_learning_rate(given(group, "the group's name"), lr);
  });
}

fusestep_status fusestep_set_clip_norm(fusestep_optimizer* optimizer, double clip_norm) {
  return collective(optimizer, [&](Optimizer& self) { self.set_clip_norm(clip_norm); });
}

fusestep_status fusestep_set_loss_scale(fusestep_optimizer* optimizer, double scale) {
  return collective(optimizer, [&](Optimizer& self) { self.set_loss_scale(scale); });
}

fusestep_status fusestep_copy_loss_scale(fusestep_optimizer* optimizer,
                                         const fusestep_array* destination) {
  return guarded(optimizer, [&](Optimizer& self) {
    self.copy_loss_scale(view_of(destination, "the destination"));
  });
}

fusestep_status fusestep_set_steps(fusestep_optimizer* optimizer, int64_t steps) {
  return collective(optimizer, [&](Optimizer& self) { self.set_steps(steps); });
}

fusestep_status fusestep_read_state(fusestep_optimizer* optimizer, const char* tensor, int state,
                                    const fusestep_array* destination) {
  return collective(optimizer, [&](Optimizer& self) {
    given(tensor, "the tensor's name");
    self.read_state(tensor, enumerator_from<State>(state, "state"),
                    view_of(destination, tensor, "the destination"));
  });
}

fusestep_status fusestep_write_state(fusestep_optimizer* optimizer, const char* tensor, int state,
                                     const fusestep_array* source) {
  return collective(optimizer, [&](Optimizer& self) {
    given(tensor, "the tensor's name");
    self.write_state(tensor, enumerator_from<State>(state, "state"),
                     view_of(source, tensor, "the source"));
  });
}

fusestep_status fusestep_read_rule_state(fusestep_optimizer* optimizer, const char* tensor,
                                         const char* array, const fusestep_array* destination) {
  return collective(optimizer, [&](Optimizer& self) {
    given(tensor, "the tensor's name");
    self.read_rule_state(tensor, given(array, "the array's name"),
                         view_of(destination, tensor, "the destination"));
  });
}

fusestep_status fusestep_write_rule_state(fusestep_optimizer* optimizer, const char* tensor,
                                          const char* array, const fusestep_array* source) {
  return collective(optimizer, [&](Optimizer& self) {
    given(tensor, "the tensor's name");
    self.write_rule_state(tensor, given(array, "the array's name"),
                          view_of(source, tensor, "the source"));
  });
}

fusestep_status fusestep_get_step_count(fusestep_optimizer* optimizer, const char* tensor,
                                        int64_t* count) {
  return guarded(optimizer, [&](Optimizer& self) {
    *given(count, "the place for the count") = self.step_count(given(tensor, "the tensor's name"));
  });
}

fusestep_status fusestep_set_step_count(fusestep_optimizer* optimizer, const char* tensor,
                                        int64_t count) {
  return collective(optimizer, [&](Optimizer& self) {
    self.set_step_count(given(tensor, "the tensor's name"), count);
  });
}

fusestep_status fusestep_reset_state(fusestep_optimizer* optimizer, const char* tensor) {
  return collective(optimizer,
                    [&](Optimizer& self) { self.reset_state(given(tensor, "the tensor's name")); });
}

fusestep_status fusestep_refresh_master(fusestep_optimizer* optimizer, const char* tensor) {
  return guarded(optimizer,
                 [&](Optimizer& self) { self.refresh_master(given(tensor, "the tensor's name")); });
}

fusestep_status fusestep_refresh_masters(fusestep_optimizer* optimizer) {
  return guarded(optimizer, [&](Optimizer& self) { self.refresh_masters(); });
}

fusestep_status fusestep_swap_averages(fusestep_optimizer* optimizer) {
  return collective(optimizer, [](Optimizer& self) { self.swap_averages(); });
}

fusestep_status fusestep_restore_best(fusestep_optimizer* optimizer) {
  return collective(optimizer, [](Optimizer& self) { self.restore_best(); });
}

fusestep_status fusestep_objective_changed(fusestep_optimizer* optimizer) {
  return collective(optimizer, [](Optimizer& self) { self.objective_changed(); });
}
