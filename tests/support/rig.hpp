// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/array.hpp"
#include "support/problem.hpp"
#include "support/verdict.hpp"

#include <fusestep/optimizer.hpp>

#include <map>
#include <string>
#include <vector>

namespace fusestep::test {

/// The caller's side of a Problem: a weight and a gradient Array for each tensor.
struct Model {
  struct Tensor {
    Array weight;
    Array gradient;
    std::vector<State> states{};
    std::vector<OtherArray> other_arrays{};
    bool has_gradient = true;
  };

  explicit Model(const Problem& problem);
  /// Allocates the group's tensors.
  Group add(const GroupSpec& spec);
  Verdict gradients_are(const Gradients& gradients) const;
  /// Whether the memory around and between the arrays' elements is unchanged.
  [[nodiscard]] bool guards_intact() const;

  std::map<std::string, Tensor> tensors;
  std::vector<Group> groups;
};

/// An Optimizer with its Model, driven by plain numbers.
struct Rig : Model {
  explicit Rig(const Problem& problem,
               const Execution& execution = Kokkos::DefaultExecutionSpace());
  /// Only in programs that use MPI.
  Rig(const Problem& problem, const Sharding& sharding);
  Rig(Model model, const Options& options, const Sharding& sharding);

  /// Writes the gradients. Those not listed are marked absent and filled with NaN, so that a test
  /// fails if the library reads them.
  void load(const Gradients& gradients);
  void step(const Gradients& gradients, const StepOptions& options = {});

  [[nodiscard]] Values weights(const std::string& tensor) const;
  [[nodiscard]] Values state(const std::string& tensor, State kind) const;
  [[nodiscard]] Values rule_state(const std::string& tensor, const std::string& array) const;
  [[nodiscard]] Values first_moment(const std::string& tensor) const;
  void write_state(const std::string& tensor, State kind, const Values& values);

  /// Each tensor's weights, state and step count, and the count of applied steps.
  [[nodiscard]] Readout readout() const;
  /// `readout()` plus the numbers of the report.
  [[nodiscard]] Readout readout_with_report() const;

  Optimizer optimizer;
};

std::string name_of(State state);

}  // namespace fusestep::test
