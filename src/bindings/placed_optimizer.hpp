// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "bindings/runtime.hpp"
#include "search/search.hpp"
#include "state/changes.hpp"
#include "step/engine.hpp"
#include "step/sharded_call.hpp"

#include <fusestep/fusestep.hpp>

#include <unistd.h>

#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

namespace fusestep::detail {

/// A snapshot for a caller outside C++.
class CallersSnapshot {
 public:
  CallersSnapshot() = default;
  CallersSnapshot(const CallersSnapshot&) = delete;
  CallersSnapshot& operator=(const CallersSnapshot&) = delete;
  ~CallersSnapshot() {
    // A forked child may not call a GPU's runtime.
    if (getpid() != process_ && !backend::survives_fork) std::ignore = snapshot_.release();
    if (!snapshot_) return;
    const CurrentGpuGuard guard;
    snapshot_.reset();
  }

  Snapshot& operator*() const { return *snapshot_; }

 private:
  pid_t process_ = getpid();
  std::unique_ptr<Snapshot> snapshot_ = std::make_unique<Snapshot>();
};

/// An optimizer for a caller outside C++, with the GPU and the stream on which its calls run.
class PlacedOptimizer {
 public:
  /// `more` is the constructor's Options and any Sharding.
  template <class... More>
  PlacedOptimizer(Target target, const std::vector<Group>& groups, const More&... more)
      : home_(target.stream) {
    target.follow_weights(groups);
    const CallScope scope(target);
    optimizer_ = std::make_unique<Optimizer>(scope.execution(), groups, more...);
    target.gpu = optimizer_->impl_engine().state.device.gpu();
    target_ = target;
  }
  PlacedOptimizer(const PlacedOptimizer&) = delete;
  PlacedOptimizer& operator=(const PlacedOptimizer&) = delete;
  ~PlacedOptimizer() {
    // A forked child, such as a data loader, may call neither a GPU's runtime nor MPI.
    if (getpid() != process_ && (!backend::survives_fork || !is_own_process())) {
      [[maybe_unused]] const Optimizer* const leaked = optimizer_.release();
      return;
    }
    const CurrentGpuGuard guard;
    optimizer_.reset();
  }

  /// Returns `function(optimizer, arguments...)`.
  template <class Function, class... Arguments>
  auto call(Function function, const Arguments&... arguments) {
    const CallScope scope(target_);
    check_is_own_process();
    move_home(optimizer_->impl_unplanned_engine().state, scope.execution());
    if constexpr (std::is_void_v<std::invoke_result_t<Function, Optimizer&, const Arguments&...>>) {
      std::invoke(function, *optimizer_, arguments...);
      finish_on_own_stream();
    } else {
      auto result = std::invoke(function, *optimizer_, arguments...);
      finish_on_own_stream();
      return result;
    }
  }

  /// See Channel::announce_error.
  void announce_error(const std::string& text) const {
    if (is_own_process()) optimizer_->impl_unplanned_engine().state.channel().announce_error(text);
  }

  /// See JobQueue::close.
  void close_exchange() const {
    const OptimizerState& state = optimizer_->impl_engine().state;
    if (state.distribution().overlaps) state.exchange->jobs().close();
  }

  /// Whether other ranks take part in the next step.
  [[nodiscard]] bool step_is_collective(bool last_in_window) const {
    const OptimizerState& state = optimizer_->impl_engine().state;
    if (state.search && state.search->is_finished(state)) return false;
    return state.distribution().is_sharded &&
           is_collective_call(state, {.last_in_window = last_in_window}, true);
  }

  /// Sets the stream for later calls. Without a stream, they return to the constructor's.
  void use_stream(std::optional<backend::Stream> stream) {
    const Target former = target_;
    target_.stream = stream ? stream : home_;
    if (target_.stream == former.stream) return;
    try {
      call([](Optimizer&) {});
    } catch (...) {
      target_ = former;
      throw;
    }
  }

 private:
  /// A caller who gave no stream has no way to order its own work after ours.
  void finish_on_own_stream() const {
    const Device& device = optimizer_->impl_unplanned_engine().state.device;
    if (target_.stream || device.is_host() || device.is_capturing()) return;
    static const std::string label = "FuseStep::Optimizer::own_stream";
    device.wait(label);
  }

  [[nodiscard]] bool is_own_process() const {
    return optimizer_->impl_unplanned_engine().state.channel().size() == 1 || getpid() == process_;
  }

  void check_is_own_process() const {
    if (is_own_process()) return;
    throw Error(
        "the optimizer is sharded, and this process is a fork of its rank, expected the rank");
  }

  pid_t process_ = getpid();
  std::optional<backend::Stream> home_;
  Target target_;
  std::unique_ptr<Optimizer> optimizer_;
};

}  // namespace fusestep::detail
