// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "bindings/placed_optimizer.hpp"
#include "bindings/python/gil.hpp"
#include "bindings/python/ranks.hpp"
#include "bindings/python/settings.hpp"

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace fusestep::detail {

using StreamHandle = std::optional<std::uintptr_t>;
using Name = const std::string&;

/// An optimizer that Python threads take turns with.
class Handle {
 public:
  /// `gpu` is the GPU to use even if no weight is there yet.
  Handle(nb::handle groups, const nb::dict& options, nb::handle sharding, std::optional<int> gpu,
         StreamHandle stream) {
    const std::vector<Group> list = groups_from(groups);
    const Options settings = options_from(options);
    const Target target{.gpu = gpu, .stream = stream};
    if (sharding.is_none()) {
      const ReleasedGil release;
      optimizer_.emplace(target, list, settings);
    } else {
      const Connection ranks = connection_from(sharding);
      const ReleasedGil release;
      optimizer_.emplace(target, list, settings, ranks);
    }
    note_names(list);
  }

  /// Calls `function(optimizer, arguments...)` while other Python threads run.
  template <class Function, class... Arguments>
  auto call(Function function, const Arguments&... arguments) {
    const ReleasedGil release;
    const ActiveCall active;
    const std::scoped_lock lock(mutex_);
    return optimizer_->call(function, arguments...);
  }

  /// Like `call`, but on `stream`, or on the constructor's if none is given. Later calls stay on
  /// it.
  template <class Function, class... Arguments>
  void call_on(StreamHandle stream, Function function, const Arguments&... arguments) {
    const ReleasedGil release;
    const ActiveCall active;
    const std::scoped_lock lock(mutex_);
    optimizer_->use_stream(stream);
    optimizer_->call(function, arguments...);
  }

  /// Returns `function(optimizers)`, which runs on the first optimizer's GPU and stream.
  template <class Function>
  static auto call_together(const std::vector<Handle*>& handles, Function function) {
    const ReleasedGil release;
    const ActiveCall active;
    std::vector<std::unique_lock<std::mutex>> locks;
    locks.reserve(handles.size());
    // The set locks each handle once, and in the same order on all threads, to avoid deadlock.
    for (Handle* each : std::set(handles.begin(), handles.end())) locks.emplace_back(each->mutex_);
    std::vector<Optimizer*> all;
    all.reserve(handles.size());
    for (Handle* each : handles) {
      all.push_back(each->optimizer_->call([](Optimizer& optimizer) { return &optimizer; }));
    }
    return handles.at(0)->optimizer_->call([&](Optimizer& /*first*/) { return function(all); });
  }

  /// Calls `function(state)`, for what the C++ interface does not offer.
  template <class Function>
  auto on_state(Function function) {
    return call([&](Optimizer& optimizer) { return function(optimizer.impl_engine().state); });
  }

  void announce_error(const std::string& text) {
    const ReleasedGil release;
    const ActiveCall active;
    const std::scoped_lock lock(mutex_);
    optimizer_->announce_error(text);
  }

  bool step_is_collective(bool last_in_window) {
    return call([&](Optimizer&) { return optimizer_->step_is_collective(last_in_window); });
  }

  void add_groups(nb::handle objects) {
    const std::vector<Group> groups = groups_from(objects);
    call([&](Optimizer& optimizer) {
      detail::add_groups(optimizer.impl_unplanned_engine(), "add_group", groups);
    });
    note_names(groups);
  }

  /// With `values_moved`, each new weight holds what the old one did.
  void rebind(nb::handle objects, bool values_moved) {
    std::vector<Binding> bindings;
    for (const nb::handle object : objects) {
      const auto name = value_from<std::string>(object.attr("tensor"), "a tensor's name");
      bindings.push_back({.tensor = name,
                          .weight = view_from(object.attr("weight"), {"the weight", name}),
                          .gradient = view_from(object.attr("gradient"), {"the gradient", name})});
    }
    on_state([&](OptimizerState& state) {
      (values_moved ? rebind_moved : detail::rebind)(state, bindings);
    });
  }

  /// Binds one gradient or None to each tensor, in the order added, without keeping them alive:
  /// PyTorch frees gradients between steps, and counts on getting the memory back.
  void borrow_gradients(const nb::list& gradients, nb::handle to_capsule) {
    if (gradients.size() != names_.size()) throw Error("expected one gradient for each tensor");
    std::vector<Binding> bindings;
    bindings.reserve(names_.size());
    for (const nb::handle gradient : gradients) {
      bindings.push_back(borrowed(bindings.size(), gradient, to_capsule));
    }
    call([&](Optimizer& optimizer) { optimizer.rebind(bindings); });
  }

  /// Borrows one tensor's gradient as `borrow_gradients` does, and reports it as ready.
  void report_gradient(std::size_t tensor, nb::handle gradient, nb::handle to_capsule) {
    const Binding binding = borrowed(tensor, gradient, to_capsule);
    call([&](Optimizer& optimizer) {
      optimizer.rebind({binding});
      optimizer.gradients_ready({binding.tensor});
    });
  }

  /// Lets the transfers in the background end. Their thread may need the GIL for that.
  void close_exchange() {
    const ReleasedGil release;
    const std::scoped_lock lock(mutex_);
    optimizer_->close_exchange();
  }

 private:
  Binding borrowed(std::size_t tensor, nb::handle gradient, nb::handle to_capsule) const {
    Name name = names_.at(tensor);
    return {.tensor = name,
            .gradient = gradient.is_none()
                            ? AnyView()
                            : view_borrowed_from(to_capsule(gradient), {"the gradient", name})};
  }

  static std::vector<Group> groups_from(nb::handle objects) {
    std::vector<Group> groups;
    for (const nb::handle group : objects) groups.push_back(group_from(group));
    return groups;
  }

  void note_names(const std::vector<Group>& groups) {
    for (const Group& group : groups) {
      for (const auto& tensor : group.impl_description().tensors) names_.push_back(tensor.name);
    }
  }

  std::optional<PlacedOptimizer> optimizer_;
  std::deque<std::string> names_;
  std::mutex mutex_;
};

/// Binds a method whose arguments need no conversion of ours.
template <auto method, class... Arguments>
auto forward(Handle& self, Arguments... arguments) {
  return self.call(method, arguments...);
}

}  // namespace fusestep::detail
