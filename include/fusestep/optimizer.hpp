// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/any_view.hpp>
#include <fusestep/execution.hpp>
#include <fusestep/group.hpp>
#include <fusestep/options.hpp>
#include <fusestep/report.hpp>
#include <fusestep/rules.hpp>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace fusestep {

struct Sharding;
namespace detail {
struct Connection;
struct Engine;
}  // namespace detail

/// The arrays kept for a tensor. Adam and LAMB have two moments, AMSGrad three, the others one.
/// `master` is the weight in full precision, however it is held. `average` needs
/// GroupOptions::average.
enum class State : std::uint8_t { first_moment, second_moment, max_second_moment, master, average };

/// Other Views for a tensor, of its shape and types.
struct Binding {
  std::string tensor{};
  AnyView weight{};  ///< `{}` keeps the present one
  AnyView gradient;  ///< always give it: `{}` marks the tensor as having none
};

/// Updates the caller's Views. Calls are enqueued on the execution space and return at once, unless
/// marked "waits". One thread at a time may use an optimizer, and it must be destroyed before
/// Kokkos is finalised.
///
/// When sharded, every call that is not marked "local" is collective and waits: all ranks make it,
/// with equal settings, and all raise the same error.
class Optimizer {
 public:
  Optimizer(const Execution& execution, const std::vector<Group>& groups,
            const Options& options = {});
  Optimizer(const Execution& execution, const std::vector<Group>& groups, const Options& options,
            const Sharding& sharding);
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  ~Optimizer();

  // Stepping

  /// Takes the present gradients. Local while it leaves a window open.
  void step(const StepOptions& options = {});
  /// The first half of `step`: `report` then gives the norm. Until `apply`, the gradients must stay
  /// as they are, and calls that change tensors or state are refused.
  void measure(const StepOptions& options = {});
  /// The second half of `step`.
  void apply(const ApplyOptions& options = {});
  /// Applies an open window without taking gradients. Does nothing if no window is open.
  void close_window(const StepOptions& options = {});
  /// For a step replayed from a graph, whose arguments are frozen. Local.
  void set_next_step(const NextStepOptions& options);
  /// Fills every bound gradient with zeros; none may be const. Local.
  void zero_grad();
  /// Waits. Local.
  [[nodiscard]] Report report() const;

  // Overlap. Without Sharding::overlap these only check the names. All are local.

  /// Starts to reduce these gradients, which must then stay as they are until the next step. Ranks
  /// may report in any order, or not at all. To change one after all, report it again afterwards.
  void gradients_ready(const std::vector<std::string>& tensors);
  /// After a step, the weights arrive in the background. Until this returns for a tensor, its
  /// weight must be neither read nor written.
  void wait_for_weights(const std::vector<std::string>& tensors);
  void wait_for_weights();

  // Tensors and groups

  /// Waits. The group's tensors start at step count 0; its schedule reads the optimizer's count.
  void add_group(const Group& group);
  /// A tensor without a gradient is left untouched, until it is marked again. Local.
  void set_has_gradient(std::string_view tensor, bool has_gradient);
  /// Keeps the tensor's state, masters included, and marks it as having a gradient or not. Local.
  void rebind(std::string_view tensor, const AnyView& weight, const AnyView& gradient);
  /// The same for many tensors, with one transfer to the device. Local.
  void rebind(const std::vector<Binding>& bindings);

  // Settings. The getters are local.

  [[nodiscard]] Rule rule(std::string_view group) const;
  /// New settings of the rule that the group has.
  void set_rule(std::string_view group, const Rule& rule);
  [[nodiscard]] GroupOptions group_options(std::string_view group) const;
  void set_group_options(std::string_view group, const GroupOptions& options);
  /// The rate of the next step: the rule's `lr` times the schedule's factor. Waits.
  [[nodiscard]] double scheduled_learning_rate(std::string_view group) const;
  /// Sets the rule's `lr`.
  void set_learning_rate(std::string_view group, double lr);
  /// For an optimizer that measures its gradients (see Options). Infinity clips nothing.
  void set_clip_norm(double clip_norm);
  /// For an optimizer with Options::loss_scaling and no open window. Waits if it accumulates.
  void set_loss_scale(double scale);
  /// Writes the loss scale to one float or double that the execution space reaches. Local.
  void copy_loss_scale(const AnyView& destination) const;
  /// Sets the count of applied steps, which drives the schedules.
  void set_steps(std::int64_t steps);

  // State. Arrays are copied, element (i, j) to (i, j), from and to Views of the
  // tensor's shape, in any layout and memory space: double for fp64 weights, otherwise float. All
  // wait.

  /// When sharded, every rank receives the whole of a replicated tensor, or of its piece.
  void read_state(std::string_view tensor, State state, const AnyView& destination) const;
  /// Writing the master also sets the weight.
  void write_state(std::string_view tensor, State state, const AnyView& source);
  /// The same two for an array that the rule declares, by its name; see docs/custom-rules.md.
  void read_rule_state(std::string_view tensor, std::string_view array,
                       const AnyView& destination) const;
  void write_rule_state(std::string_view tensor, std::string_view array, const AnyView& source);
  /// The number of updates that the tensor has had. Local.
  [[nodiscard]] std::int64_t step_count(std::string_view tensor) const;
  void set_step_count(std::string_view tensor, std::int64_t count);
  /// Starts the tensor's state afresh, with a step count of 0. Its master stays, and its average
  /// starts again from it.
  void reset_state(std::string_view tensor);
  /// Derives masters from the 16-bit weights again, after the caller has overwritten those. A
  /// tensor of any type that has had no update also starts its average again. Local.
  void refresh_masters();
  void refresh_master(std::string_view tensor);

  // Averaged weights

  /// Puts each average in its weight's place, for evaluation. The next call brings back the weights
  /// and their masters, to the bit. Between the two, calls that step, save, load, add a group,
  /// rebind a weight or touch state are refused.
  void swap_averages();

  // These serve the library and are not part of the interface.
  Optimizer(const Execution& execution, const std::vector<Group>& groups, const Options& options,
            const detail::Connection& connection);
  [[nodiscard]] detail::Engine& impl_engine() const;

 private:
  std::unique_ptr<detail::Engine> engine_;
};

}  // namespace fusestep
