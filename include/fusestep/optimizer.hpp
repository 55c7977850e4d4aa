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
struct SnapshotData;
}  // namespace detail

// begin generated in_cpp.declarations: State
/// Names the most common arrays that the optimizer keeps for a tensor. Adam, LAMB and SOAP have two
/// moments, and AMSGrad has three. Lion, SGD and Muon have the first, and schedule-free AdamW the
/// second.
enum class State : std::uint8_t {
  first_moment,
  second_moment,
  max_second_moment,
  /// The weight in full precision, however it is stored.
  master,
  /// Only for a group that keeps an average.
  average,
};

// end generated

/// New Views for one tensor, for Optimizer::rebind. They must have the tensor's shape and types.
struct Binding {
  std::string tensor{};  ///< the tensor's name
  AnyView weight{};      ///< `{}` keeps the current weight
  AnyView gradient;      ///< must be given; `{}` marks the tensor as having no gradient
};

/// The weights and all state of one optimizer, as they were at one moment. It lies in the memory of
/// the optimizer's execution space, and when sharded holds only this rank's share. Destroy it
/// before Kokkos is finalised.
class Snapshot {
 public:
  /// Makes an empty one, for Optimizer::snapshot to fill.
  Snapshot();
  Snapshot(Snapshot&&) noexcept;
  Snapshot& operator=(Snapshot&&) noexcept;
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;
  ~Snapshot();

 private:
  friend class Optimizer;
  std::unique_ptr<detail::SnapshotData> data_;
};

/// Updates your weights from their gradients, and owns the state that this needs.
///
/// A call is enqueued on the execution space and returns at once, unless it is marked "Waits". One
/// thread at a time may use an optimizer. Destroy it before Kokkos and MPI are finalised.
///
/// In a sharded optimizer, a call marked "Local" involves only the calling rank. Every other call
/// is collective and waits: all ranks must make it, with equal settings, and all raise the same
/// error.
class Optimizer {
 public:
  /// Checks the groups and allocates their state. Waits.
  Optimizer(const Execution& execution, const std::vector<Group>& groups,
            const Options& options = {});
  /// Makes a data-parallel optimizer, whose state is divided among the ranks. Waits.
  Optimizer(const Execution& execution, const std::vector<Group>& groups, const Options& options,
            const Sharding& sharding);
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  ~Optimizer();

  // Stepping

  /// Updates the weights from the current gradients.
  ///
  /// With Accumulation, it adds the gradients to the window's sum, and only the window's last call
  /// updates. The calls before that are local, unless Sharding::reduce_each_call is set.
  void step(const StepOptions& options = {});
  /// Does the first half of `step`: it measures the gradients, so that `report` gives their norm.
  /// Call `apply` next. Until then, leave the gradients unchanged; calls that change tensors or
  /// state throw.
  void measure(const StepOptions& options = {});
  /// Does the second half of `step`, after `measure`: it updates the weights.
  void apply(const ApplyOptions& options = {});
  /// Ends an accumulation window early, and updates the weights from its sum. The current gradients
  /// are not added. Does nothing if no window is open.
  void close_window(const StepOptions& options = {});
  /// Sets options for the next step only. Use it for a step that is replayed from a graph, whose
  /// own arguments cannot change. Local.
  void set_next_step(const NextStepOptions& options);
  /// Fills all gradients with zeros. None of their Views may be const. Local.
  void zero_grad();
  /// Returns what the latest step did, with the counts, norms and loss scale. Waits. Local.
  [[nodiscard]] Report report() const;

  // Overlap

  /// Starts to reduce these tensors' gradients over the ranks, in the background. Leave them
  /// unchanged until the next step returns; if you do change one, report it again afterwards. Ranks
  /// may report in any order, or not at all. Without Sharding::overlap, it only checks the names.
  /// Local.
  void gradients_ready(const std::vector<std::string>& tensors);
  /// Waits until these tensors' new weights have arrived. With Sharding::overlap, neither read nor
  /// write a weight after a step until this has returned for it. Without overlap, it only checks
  /// the names. Local.
  void wait_for_weights(const std::vector<std::string>& tensors);
  /// Waits until all new weights have arrived. Local.
  void wait_for_weights();

  // Tensors and groups

  /// Adds a group of tensors. Their step counts start at 0, but the group's schedule follows the
  /// optimizer's count of steps. Waits.
  void add_group(const Group& group);
  /// Marks a tensor as having a gradient or not. Steps leave a tensor without one untouched. The
  /// mark stays until you change it. Local.
  void set_has_gradient(std::string_view tensor, bool has_gradient);
  /// Gives a tensor new Views, and keeps its state and master. `{}` for the weight keeps the
  /// current one. `{}` for the gradient marks the tensor as having none. Local.
  void rebind(std::string_view tensor, const AnyView& weight, const AnyView& gradient);
  /// Gives many tensors new Views, with a single transfer to the device. Local.
  void rebind(const std::vector<Binding>& bindings);

  // Settings

  /// Returns a group's rule and its settings. Local.
  [[nodiscard]] Rule rule(std::string_view group) const;
  /// Changes the settings of a group's rule. It must stay the same kind of rule.
  void set_rule(std::string_view group, const Rule& rule);
  /// Returns a group's options. Local.
  [[nodiscard]] GroupOptions group_options(std::string_view group) const;
  /// Changes a group's options. Those that decide what state is kept cannot change.
  void set_group_options(std::string_view group, const GroupOptions& options);
  /// Returns a group's learning rate for the next step: its `lr` times the schedule's factor.
  /// Waits. Local.
  [[nodiscard]] double scheduled_learning_rate(std::string_view group) const;
  /// Sets the `lr` of a group's rule. The schedule still multiplies it.
  void set_learning_rate(std::string_view group, double lr);
  /// Sets the norm that gradients are clipped to; infinity clips nothing. The optimizer must have
  /// been made with `clip_norm`, `loss_scaling` or `skip_non_finite` in its Options.
  void set_clip_norm(double clip_norm);
  /// Sets the loss scale. It needs Options::loss_scaling, and throws while an accumulation window
  /// is open. Waits if the optimizer accumulates.
  void set_loss_scale(double scale);
  /// Copies the loss scale to a View of one float or double, which the execution space must be able
  /// to write. Unlike `report`, it does not wait. Local.
  void copy_loss_scale(const AnyView& destination) const;
  /// Sets the count of applied steps, which drives the schedules.
  void set_steps(std::int64_t steps);

  // State

  /// Copies an array of a tensor's state to `destination`. That View has the tensor's shape, and
  /// any layout and memory space. It holds double for fp64 weights, and otherwise float. When
  /// sharded, every rank receives the whole tensor, or the whole of its Piece. Waits.
  void read_state(std::string_view tensor, State state, const AnyView& destination) const;
  /// Overwrites an array of a tensor's state from a View such as `read_state` takes. Writing the
  /// master also sets the weight. Waits.
  void write_state(std::string_view tensor, State state, const AnyView& source);
  /// Like `read_state`, but finds the array by its name; see docs/rules.md. The View has the
  /// array's shape. For a single number it has no axes, and holds double. Waits.
  void read_rule_state(std::string_view tensor, std::string_view array,
                       const AnyView& destination) const;
  /// Like `write_state`, but finds the array by its name. Waits.
  void write_rule_state(std::string_view tensor, std::string_view array, const AnyView& source);
  /// Returns the number of updates that a tensor has had. Waits. Local.
  [[nodiscard]] std::int64_t step_count(std::string_view tensor) const;
  /// Sets a tensor's count of updates, which bias correction uses. Waits.
  void set_step_count(std::string_view tensor, std::int64_t count);
  /// Resets a tensor's moments and step count. Its master stays, and its average restarts from the
  /// master. Waits.
  void reset_state(std::string_view tensor);
  /// Rebuilds all masters from the 16-bit weights. Only a group without `master_follows_weight`
  /// needs it, after you have overwritten weights. Local.
  void refresh_masters();
  /// Does what `refresh_masters` does, for one tensor. Local.
  void refresh_master(std::string_view tensor);

  // Going back

  /// Copies the weights and all state: the arrays, the counts, the loss scale and any open
  /// accumulation window. Waits.
  [[nodiscard]] Snapshot snapshot();
  /// Does the same in the memory of an earlier snapshot, which is faster and needs no more. Waits.
  void snapshot(Snapshot& overwritten);
  /// Goes back to a snapshot of this optimizer, to the bit. Settings such as the learning rate stay
  /// as they are now. The snapshot can be restored again, until a group is added. Waits.
  void restore(const Snapshot& snapshot);

  // L-BFGS and Broyden

  /// Puts the best point so far into the weights, in place of the next one to try. The search can
  /// go on from there. Waits.
  void restore_best();
  /// Says that later losses are those of another function, or that you have set the weights. The
  /// search starts again from its best point, or from the weights that you set, and keeps what it
  /// knows of the curvature. Waits.
  void objective_changed();

  // Averaged weights

  /// Puts each average in its weight's place, for evaluation. With ScheduleFree, that is the rule's
  /// own average. A second call restores the weights and their masters exactly. Between the two, it
  /// is an error to step, save, load, add a group, rebind a weight, or read or write state.
  void swap_averages();

  // These serve the library and are not part of the interface.
  Optimizer(const Execution& execution, const std::vector<Group>& groups, const Options& options,
            const detail::Connection& connection);
  [[nodiscard]] detail::Engine& impl_engine() const;
  [[nodiscard]] detail::Engine& impl_unplanned_engine() const;

 private:
  std::unique_ptr<detail::Engine> engine_;
};

}  // namespace fusestep
