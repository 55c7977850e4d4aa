// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "exchange/exchange.hpp"
#include "step/catalog.hpp"
#include "step/kernels.hpp"
#include "step/store.hpp"
#include "step/table_set.hpp"

#include <fusestep/optimizer.hpp>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fusestep::detail {

/// What is behind an Optimizer: its tensors, their state, and the order of a step's stages.
class Engine {
 public:
  /// `exchange` is null for one process.
  Engine(const Device& device, std::unique_ptr<Exchange> exchange, std::span<const Group> groups,
         const Options& options);

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] const Catalog& catalog() const { return catalog_; }
  [[nodiscard]] const TableSet& tables() const { return tables_; }
  [[nodiscard]] const StepSettings& settings() const { return settings_; }
  [[nodiscard]] const Role& role() const { return role_; }
  [[nodiscard]] const Exchange* exchange() const { return exchange_.get(); }
  [[nodiscard]] bool has_windows() const { return has_windows_; }
  /// Waits.
  [[nodiscard]] Control read_control() const { return tables_.control.read(device_, 0); }

  /// Runs `check`, which may throw but changes nothing. When sharded, all ranks then throw if it
  /// threw on any, or if they differ in `call` or in the lines that `describe` returns.
  template <class Check, class Describe>
  void agree(std::string_view call, const Check& check, const Describe& describe) const {
    if (!exchange_) return check();
    std::optional<std::string> failure;
    std::string facts;
    try {
      check();
      facts = describe();
    } catch (const std::exception& error) {
      failure = error.what();
    }
    exchange_->agree(call, failure, facts);
  }

  /// Throws between `measure` and `apply`.
  void check_between_steps(std::string_view call) const;
  /// Throws after a load that failed half-way.
  void check_undamaged(std::string_view call) const;
  void set_damaged(bool damaged) { damaged_ = damaged; }

  // engine.cpp: tensors and settings

  void add_groups(std::string_view call, std::span<const Group> groups);
  void set_has_gradient(std::string_view tensor, bool has_gradient);
  void rebind(std::span<const Binding> bindings);
  /// Applies `change` to a copy of the group, and keeps the result if it is allowed.
  void change_group(std::string_view call, std::string_view name,
                    const std::function<void(GroupEntry&)>& change);
  void set_clip_norm(double clip_norm);
  /// Has each step read the group's rate from one number in device memory, which the caller keeps
  /// alive. No View returns to the rule's own.
  void bind_learning_rate(std::string_view group, const AnyView& lr);
  /// Takes this instance in place of the constructor's.
  void move_home(const Execution& execution);

  // stepping.cpp

  void step(const StepOptions& options, bool takes_gradients);
  void measure(const StepOptions& options);
  void apply(const ApplyOptions& options);
  void set_next_step(const NextStepOptions& options);
  void zero_grad() const;
  [[nodiscard]] Report report() const;

  // sharded_step.cpp

  /// Gives every rank the weights that the others own.
  void share_weights();
  /// Makes an open window one total, held by the owners, from which the run then continues. Returns
  /// for each tensor whether the window has a gradient for it.
  std::vector<std::uint8_t> fold_window();

  // restoring.cpp

  /// All that lasts between steps but the arrays. Settings and counters are in the field lists'
  /// names.
  struct Scalars {
    NamedNumbers settings{};
    NamedNumbers counters{};
    std::vector<NamedNumbers> groups{};       ///< rule and options of each
    std::vector<std::int64_t> step_counts{};  ///< of each tensor
    std::vector<std::uint8_t> in_window{};    ///< of each tensor
  };
  /// Scalars that were checked, with the memory that they need.
  struct Restoration {
    Control control{};
    std::vector<GroupEntry> groups{};
    std::vector<Progress> progress{};
    std::vector<std::uint8_t> in_window{};
    std::vector<Buffer> new_windows{};
    std::vector<TensorRecord> records{};
  };

  /// Collective, as it folds an open window.
  Scalars export_scalars();
  /// Throws if they are out of range. Changes nothing. Numbers that are left out keep their values.
  [[nodiscard]] Restoration prepare_restoration(const Scalars& scalars) const;
  /// Leaves the window's sums zero, for StateAccess to fill. Not collective.
  void restore(Restoration restoration);

 private:
  struct Addition;
  [[nodiscard]] Addition prepare_addition(std::span<const Group> groups) const;
  [[nodiscard]] std::string describe(const Addition& addition) const;
  void check_pieces_cover(const Catalog& catalog) const;
  void upload_bindings(Range changed) const;
  [[nodiscard]] bool knows_device_bindings();

  /// Checks the options, and moves to their execution space instance.
  void accept_step(const StepOptions& options);
  void start_call(std::string_view call, const StepOptions& options, bool takes_gradients,
                  bool measures);
  void finish_call(const ApplyOptions& options);
  void update();

  [[nodiscard]] bool is_collective_call(const StepOptions& options, bool takes_gradients) const;
  [[nodiscard]] std::string describe_step(const StepOptions& options, bool takes_gradients) const;
  void exchange_and_measure(bool measures);
  [[nodiscard]] double own_clip_factor() const;
  void reduce_gradients(const std::vector<std::uint8_t>& has_own, double factor);
  [[nodiscard]] std::vector<std::uint8_t> present_anywhere(std::vector<std::uint8_t> has_own) const;
  [[nodiscard]] FlatArray callers_arrays(const Store& store, bool gradients) const;
  [[nodiscard]] bool is_reduced(const Store& store) const {
    return store.replicated && role_.reduces_gradients;
  }

  Device device_;
  Execution home_;  // the constructor's instance
  std::unique_ptr<Exchange> exchange_;
  Role role_;
  StepSettings settings_;
  Catalog catalog_;
  std::vector<Store> stores_;
  std::vector<double> matrix_loads_;
  TableSet tables_;
  bool has_windows_;
  bool awaits_apply_ = false;
  bool call_is_collective_ = false;
  bool damaged_ = false;
  bool bindings_were_captured_ = false;
  /// Per tensor, after `fold_window`: the reduced gradient holds the start of the open window.
  std::vector<std::uint8_t> folded_;
};

}  // namespace fusestep::detail
