// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/array.hpp"
#include "support/numbers.hpp"

#include <fusestep/group.hpp>
#include <fusestep/optimizer.hpp>
#include <fusestep/options.hpp>

#include <map>
#include <optional>
#include <string>
#include <vector>

// What is to be optimised, as plain data that both the library and the reference are built from.

namespace fusestep::test {

struct TensorSpec {
  std::string name;
  Values weights;
  Type type = Type::fp32;
  bool fp32_gradient = false;  ///< for 16-bit weights
  TensorOptions options{};
  std::size_t offset = 0;             ///< in elements, from an aligned address
  std::vector<std::int64_t> shape{};  ///< row-major; empty for a vector
  Spacing spacing = Spacing::dense;
  Spacing gradient_spacing = Spacing::dense;

  [[nodiscard]] Type gradient_type() const { return fp32_gradient ? Type::fp32 : type; }
};

struct GroupSpec {
  std::string name;
  Rule rule;
  std::vector<TensorSpec> tensors{};
  GroupOptions options{};

  /// Does nothing under a rule that has an average of its own.
  void keep_average(const Average& average) {
    if (rule.name() != ScheduleFree::rule_name) options.average = average;
  }
};

struct Problem {
  std::vector<GroupSpec> groups{};
  Options options{};
};

/// By tensor name. A tensor that is not listed has no gradient.
using Gradients = std::map<std::string, Values>;

/// One way to hold a tensor.
struct Precision {
  const char* name;
  Type type;
  bool fp32_gradient = false;
  Master master = Master::float32;
};

const std::vector<Precision>& all_precisions();
/// Each rule in each of its variants, with decay.
const std::vector<Rule>& all_rules();
/// The arrays that `read_state` gives under this rule, the master included.
std::vector<State> states_of(const Rule& rule);
/// The states of the group's rule, and the average if the group keeps one.
std::vector<State> states_of(const GroupSpec& group);

/// An array of state that no State stands for. Without a shape it is one number.
struct OtherArray {
  std::string name;
  Type type;
  Shape shape;
};
std::vector<OtherArray> other_arrays_of(const Rule& rule, const TensorSpec& tensor);

/// The precision's own, if the rule accepts that.
Master master_for(const Rule& rule, const Precision& precision);
/// A problem with one group, named "group", that holds these tensors.
Problem one_group(const Rule& rule, std::vector<TensorSpec> tensors, const Options& options = {});
/// Tensors of these sizes, named "<name>.<index>", with random weights and offsets.
GroupSpec random_group(Random& random, const std::string& name, const Rule& rule,
                       const Precision& precision, const std::vector<std::size_t>& sizes);
/// Like `random_group`, but the tensors have these shapes.
GroupSpec random_matrices(Random& random, const std::string& name, const Rule& rule,
                          const Precision& precision,
                          const std::vector<std::vector<std::int64_t>>& shapes);
/// Adam, AMSGrad, Lion and LAMB with 8-bit moments, in four precisions. In group "coded<k>" tensor
/// 0 is large enough to be coded, and tensor 1 is not.
Problem every_coded_kind(Random& random, const Options& options = {});
/// Each kind of rule in some precision, with narrow moments and averages here and there. That
/// includes Muon, SOAP, and the rules of a program's own. Tensor 0 of each group is a matrix.
Problem every_family(Random& random, const Options& options = {});
/// A group for each pair of a rule and a precision.
Problem every_kind(Random& random, const std::vector<std::size_t>& sizes,
                   const Options& options = {});
/// A group for each precision, the rules taking turns.
Problem every_precision(Random& random, const std::vector<std::size_t>& sizes,
                        const Options& options = {});
/// A few groups with random rules, precisions, schedules, bounds, sizes and exemptions.
Problem random_problem(Random& random, std::size_t largest_size, const Options& options = {});
/// Returns the problem with every group's moments stored as `moments`.
Problem with_moments(Problem problem, Moments moments);
/// Returns the problem with these spacings for all its weights and gradients.
Problem spaced(Problem problem, Spacing weights, Spacing gradients);
/// Draws a gradient for each tensor, rounded to its gradient type. Each gradient is left out with
/// probability `absence`.
Gradients random_gradients(Random& random, const Problem& problem, double size = 1,
                           double absence = 0);

}  // namespace fusestep::test
