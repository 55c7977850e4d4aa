// SPDX-License-Identifier: Apache-2.0
// fusestep._native. The package's Python files are its only callers; _native.pyi has the types.

#include "bindings/python/callers_state.hpp"
#include "bindings/python/checkpoints.hpp"
#include "bindings/python/contents.hpp"
#include "bindings/python/handle.hpp"
#include "bindings/python/search_state.hpp"
#include "state/settings.hpp"

#include <array>
#include <chrono>
#include <functional>
#include <utility>

namespace fusestep::detail {
namespace {

template <void (Optimizer::*method)(const StepOptions&)>
void stepping(Handle& self, double gradient_multiplier, bool last_in_window, nb::handle loss_scale,
              nb::handle overflow, bool tensor_norms, bool zero_grad, StreamHandle stream,
              std::optional<double> loss) {
  const StepOptions options{.gradient_multiplier = gradient_multiplier,
                            .last_in_window = last_in_window,
                            .loss_scale = view_from(loss_scale, {"loss_scale"}),
                            .overflow = view_from(overflow, {"overflow"}),
                            .tensor_norms = tensor_norms,
                            .zero_grad = zero_grad,
                            .loss = loss};
  self.call_on(stream, method, options);
}

template <auto method>
void copy_state(Handle& self, Name tensor, nb::handle state, nb::handle array) {
  self.call(method, tensor, value_from<std::string>(state, "state"),
            view_from(array, {"the array", tensor}));
}

/// Changes one of a group's options.
template <auto option>
void set_option(Handle& self, Name group, nb::handle object) {
  std::remove_reference_t<decltype(GroupSettings{}.*option)> value;
  read(object, "the option", value);
  self.on_state([&](OptimizerState& state) {
    change_group(state, "set_group_options", group,
                 [&](GroupEntry& entry) { entry.options.*option = value; });
  });
}

void bind_agreement(nb::module_& native, nb::class_<Handle>& handle) {
  native.def("failed_agreements", &failed_agreements);
  native.def(
      "agree_without_optimizer",
      [](nb::handle comm, Name call, const std::optional<std::string>& error) {
        const auto open_channel = opener_of(comm);
        const ReleasedGil release;
        agree_without_optimizer(*open_channel(default_tuning()), call, error);
      },
      nb::arg(), nb::arg(), nb::arg().none());
  handle.def("announce_error", &Handle::announce_error)
      .def("step_is_collective", &Handle::step_is_collective)
      .def(
          "broadcast",
          [](Handle& self, std::uintptr_t address, std::size_t size) {
            char* bytes = reinterpret_cast<char*>(address);
            self.on_state([&](const OptimizerState& state) {
              state.channel().agree(
                  "share_buffers", [] {},
                  [&] { return "a tensor of " + std::to_string(size) + " bytes"; });
              state.channel().from_root([&] { return std::string(bytes, size); }).copy(bytes, size);
            });
          })
      .def("merge_bits", [](Handle& self, Name call, std::vector<std::uint8_t> bytes) {
        self.on_state([&](const OptimizerState& state) {
          state.channel().agree(
              call, [] {}, [&] { return to_text(std::ssize(bytes)) + " entries"; });
          state.channel().merge_bits(bytes);
        });
        return bytes;
      });
}

void bind_overlap(nb::class_<Handle>& handle) {
  using Names = std::vector<std::string>;
  handle.def("gradients_ready", &forward<&Optimizer::gradients_ready, const Names&>)
      .def("report_gradient", &Handle::report_gradient, nb::arg(), nb::arg().none(), nb::arg())
      .def(
          "wait_for_weights",
          [](Handle& self, const std::optional<Names>& tensors) {
            self.call([&](Optimizer& optimizer) {
              tensors ? optimizer.wait_for_weights(*tensors) : optimizer.wait_for_weights();
            });
          },
          nb::arg().none())
      .def("starts_early",
           [](Handle& self) {
             return self.on_state(
                 [](const OptimizerState& state) { return state.distribution().starts_early; });
           })
      .def("close_exchange", &Handle::close_exchange);
}

void bind_optimizer(nb::module_& native) {
  const auto any = nb::arg().none();
  nb::class_<Handle> handle(native, "Handle");
  handle.def(nb::init<nb::handle, const nb::dict&, nb::handle, std::optional<int>, StreamHandle>(),
             any, any, any, any, any);
  bind_agreement(native, handle);
  bind_callers_state(native, handle);
  bind_overlap(handle);
  bind_search_state(handle);

  const auto def_stepping = [&](const char* name, decltype(&stepping<&Optimizer::step>) function) {
    handle.def(name, function, nb::arg(), nb::arg(), any, any, nb::arg(), nb::arg(), any, any);
  };
  def_stepping("step", &stepping<&Optimizer::step>);
  def_stepping("measure", &stepping<&Optimizer::measure>);
  def_stepping("close_window", &stepping<&Optimizer::close_window>);
  handle
      .def(
          "apply",
          [](Handle& self, std::optional<double> gradient_norm, bool veto) {
            self.call(&Optimizer::apply,
                      ApplyOptions{.gradient_norm = gradient_norm, .veto = veto});
          },
          any, nb::arg())
      .def("use_stream",
           [](Handle& self, std::uintptr_t stream) { self.call_on(stream, [](Optimizer&) {}); })
      .def("zero_grad", &forward<&Optimizer::zero_grad>)
      .def("report", [](Handle& self) { return fields_of(self.call(&Optimizer::report)); });

  handle.def("add_groups", &Handle::add_groups)
      .def("rebind", &Handle::rebind)
      .def("borrow_gradients", &Handle::borrow_gradients)
      .def("set_has_gradient", &forward<&Optimizer::set_has_gradient, Name, bool>);

  handle
      .def("rule",
           [](Handle& self, Name group) {
             const Rule rule = self.call(&Optimizer::rule, group);
             return nb::make_tuple(std::string(rule.name()), fields_of(rule));
           })
      .def("set_rule",
           [](Handle& self, Name group, nb::handle rule) {
             self.call(&Optimizer::set_rule, group, rule_from(rule));
           })
      .def("set_schedule", &set_option<&GroupSettings::schedule>)
      .def("set_average", &set_option<&GroupSettings::average>)
      .def("set_maximize",
           [](Handle& self, Name group, bool maximizes) {
             self.on_state([&](OptimizerState& state) {
               change_group(state, "set_maximize", group,
                            [&](GroupEntry& entry) { entry.maximizes = maximizes; });
             });
           })
      .def("scheduled_learning_rate", &forward<&Optimizer::scheduled_learning_rate, Name>)
      .def("set_learning_rate", &forward<&Optimizer::set_learning_rate, Name, double>)
      .def(
          "bind_learning_rate",
          [](Handle& self, Name group, nb::handle array) {
            const AnyView lr = view_from(array, {"lr"});
            self.on_state([&](OptimizerState& state) { bind_learning_rate(state, group, lr); });
          },
          nb::arg(), any)
      .def("set_clip_norm", &forward<&Optimizer::set_clip_norm, double>)
      .def("set_loss_scale", &forward<&Optimizer::set_loss_scale, double>)
      .def("set_steps", &forward<&Optimizer::set_steps, std::int64_t>);

  handle.def("read_state", &copy_state<&Optimizer::read_rule_state>)
      .def("write_state", &copy_state<&Optimizer::write_rule_state>)
      .def("step_count", &forward<&Optimizer::step_count, Name>)
      .def("set_step_count", &forward<&Optimizer::set_step_count, Name, std::int64_t>)
      .def("reset_state", &forward<&Optimizer::reset_state, Name>)
      .def("restore_best", &forward<&Optimizer::restore_best>)
      .def("objective_changed", &forward<&Optimizer::objective_changed>)
      .def("swap_averages", &forward<&Optimizer::swap_averages>)
      .def("refresh_masters", &forward<&Optimizer::refresh_masters>)
      .def("refresh_master", &forward<&Optimizer::refresh_master, Name>);

  nb::class_<CallersSnapshot>(native, "Snapshot").def(nb::init<>());
  handle
      .def("snapshot",
           [](Handle& self, const CallersSnapshot& overwritten) {
             self.call([&](Optimizer& optimizer) { optimizer.snapshot(*overwritten); });
           })
      .def("restore", [](Handle& self, const CallersSnapshot& snapshot) {
        self.call(&Optimizer::restore, *snapshot);
      });
}

/// Binds an enqueue_multi_tensor function. `reserve(bytes)` returns the address of its workspace.
template <auto function, class... Scalars>
void stateless(StreamHandle stream, nb::handle reserve, std::int64_t chunk_size,
               nb::handle noop_flag, nb::handle objects, Scalars... scalars) {
  Target target{.stream = stream};
  std::vector<ViewList> lists;
  for (const nb::handle list : objects) {
    std::vector<AnyView> views;
    for (const nb::handle array : list) {
      target.follow(views.emplace_back(view_from(array, {"a listed tensor"})));
    }
    lists.emplace_back(views);
  }
  const AnyView flag = view_from(noop_flag, {"noop_flag"});
  const ReleasedGil release;
  const CallScope scope(target);
  auto workspace = MultiTensorWorkspace::impl_from(scope.execution(), [&](std::int64_t bytes) {
    return reinterpret_cast<std::byte*>(
        release.with_gil([&] { return nb::cast<std::uintptr_t>(reserve(bytes)); }));
  });
  function(workspace, chunk_size, flag, lists, scalars...);
}

void bind_multi_tensor(nb::module_& native) {
  const nb::arg some;
  const auto any = nb::arg().none();
  native.def("multi_tensor_adam",
             &stateless<&enqueue_multi_tensor_adam, double, double, double, double, std::int64_t,
                        int, int, double>,
             any, some, some, any, some, some, some, some, some, some, some, some, some);
  native.def("multi_tensor_lion",
             &stateless<&enqueue_multi_tensor_lion, double, double, double, std::int64_t, double>,
             any, some, some, any, some, some, some, some, some, some);
}

/// Does not start Kokkos, which would choose a GPU before any weight has said which.
void check_settings(nb::handle group, const nb::dict& options) {
  check_step_settings(step_settings_of(options_from(options)));
  const Group converted = group_from(group);
  const GroupDescription& given = converted.impl_description();
  GroupEntry{.name = given.name, .rule = given.rule, .options = flattened(given.options)}.check();
}

}  // namespace
}  // namespace fusestep::detail

NB_MODULE(_native, native) {
  using namespace fusestep::detail;
  nb::set_leak_warnings(false);  // an optimizer may well outlive the interpreter's last collection
  const nb::exception<fusestep::Error> error(native, "Error", PyExc_RuntimeError);
  error.attr("__module__") = "fusestep";
  // A text may quote a path or a damaged file, which need not be UTF-8.
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const fusestep::Error& found) {
          PyErr_SetObject(static_cast<PyObject*>(type),
                          decoded(found.what(), "backslashreplace").ptr());
        }
      },
      error.ptr());
  native.attr("version") = fusestep::version();
  constexpr std::array backends{"", "cuda", "hip", "sycl"};
  native.attr("gpu") = backends[static_cast<std::size_t>(backend::kind)];
  watch_forks();
  // Py_AtExit runs after Python's atexit handlers, which may still use an optimizer. The two
  // seconds let a daemon thread finish its last call.
  Py_AtExit([] {
    try {
      finalise_kokkos(std::chrono::seconds(2));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody is left to tell
    }
  });
  native.def("build_info", &fusestep::build_info);
  native.def("check_settings", &check_settings);
  native.def("contents_are", &contents_are);
  native.def("placement_of", &placement_of);
  bind_optimizer(native);
  bind_checkpoints(native);
  bind_multi_tensor(native);
}
