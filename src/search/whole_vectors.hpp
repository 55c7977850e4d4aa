// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

#include <cstdint>
#include <span>
#include <vector>

namespace fusestep::detail {

/// The number of weights in all tensors, however they are divided among the ranks.
std::int64_t count_weights(const TensorList& list);

/// Moves a search's arrays between the tensors and vectors on the host that have all weights. The
/// tensors follow each other by name, and each is row-major, so no layout or grid leaves a trace.
class WholeVectors {
 public:
  WholeVectors(const TensorList& list, std::span<const TensorRecord> records);

  /// Fills in this rank's elements of one copy of a SearchArrays array.
  void read(const OptimizerState& state, int array, std::int64_t copy, double* whole) const;
  void write(const OptimizerState& state, int array, std::int64_t copy, const double* whole) const;

 private:
  std::vector<std::vector<std::int64_t>> places_;  // of each tensor's owned elements
};

}  // namespace fusestep::detail
