// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "search/inverse_hessian.hpp"
#include "search/numbers.hpp"
#include "search/sweeps.hpp"

#include <fusestep/report.hpp>

#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace fusestep::detail {

/// The control of L-BFGS and Broyden. Each evaluation is measured in one sweep and judged on the
/// host, and a second sweep sets the next point. Whatever takes the state is collective.
class Search {
 public:
  /// For the tensors that the optimizer is about to have. Local.
  Search(const OptimizerState& state, const TensorList& list,
         std::span<const TensorRecord> records);

  [[nodiscard]] bool is_finished(const OptimizerState& state) const {
    return stop_reason(state) != StopReason::none;
  }
  void describe(const OptimizerState& state, Report& report) const;

  /// Takes the loss of one call in an accumulation window.
  void add_loss(double loss) { window_loss += loss; }
  /// Takes the window's losses and gradients, times `factor`, and sets this rank's weights.
  void step(const OptimizerState& state, double factor);
  /// Returns whether it has set any weights.
  bool restore_best(const OptimizerState& state);
  void change_objective();
  /// Also forgets the curvature, for weights or state that were replaced. The counts go on.
  void start_again();
  /// Reduces `window_loss` into the numbers, so that a checkpoint shows no ranks.
  void fold_loss(const OptimizerState& state);

  [[nodiscard]] std::vector<SearchArray> arrays() const { return inverse_hessian_->arrays(); }
  /// Returns these numbers, checked. All must be there.
  [[nodiscard]] SearchNumbers numbers_from(const NamedNumbers& named) const;

  SearchNumbers numbers{};
  double window_loss = 0;  ///< this rank's

 private:
  struct Given {
    OwnLoss own_loss;
    double folded_loss;
    double factor;

    [[nodiscard]] double whole(double reduced) const;
  };

  [[nodiscard]] StopReason stop_reason(const OptimizerState& state) const;
  /// After `restore_best`, goes back to the trial. A loss that is not the best point's shows that
  /// the objective has changed, and then it returns false.
  bool resume(const OptimizerState& state, const Given& given);
  /// After `change_objective`, leaves a trial for the best point. The caller may already have
  /// evaluated at the trial, so only a step can do this. Returns whether it has.
  bool leave_trial(const OptimizerState& state);
  /// After `change_objective` this looks at the weights, since the caller may have set them.
  bool is_at_trial(const OptimizerState& state);
  void return_to_best(const OptimizerState& state);
  /// Throws if `call` keeps the search from trying any new point.
  void count_pause(std::string_view call, std::string_view advice);
  void take_start(const OptimizerState& state, Given given);
  void take_trial(const OptimizerState& state, const Given& given);
  Evaluation measure(const OptimizerState& state, const Given& given, double gradient_guess);
  void choose_first_step(const Survey& survey, const Evaluation& evaluation);
  void accept(const OptimizerState& state, const Given& given, const Evaluation& evaluation);
  void give_up(const OptimizerState& state);
  void move(const OptimizerState& state, double length, bool accepts);
  [[nodiscard]] std::pair<SearchCall, std::vector<Pair>> move_to(double length) const;
  [[nodiscard]] bool has_small_gradient(const OptimizerState& state) const;
  [[nodiscard]] double in_units(double loss) const;
  [[nodiscard]] double norm_of(const Evaluation& evaluation) const;

  std::int64_t history_;
  double rounding_;  // of the loss, as a share of it
  std::unique_ptr<InverseHessian> inverse_hessian_;
  Sweeps sweeps_;
};

}  // namespace fusestep::detail
