// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "kernels/kernels.hpp"
#include "state/optimizer_state.hpp"

#include <cstdint>
#include <span>
#include <vector>

namespace fusestep::detail {

/// Runs the sweeps that sum over rows and columns, for one batch. It takes each tensor a slice at a
/// time, so that their terms need little memory and stay in a CPU's cache.
class LineSummer {
 public:
  /// Enters the places of the members' rows and columns in `contents`.
  LineSummer(const Device& device, const TensorList& list, const Batch& batch,
             TableContents& contents);

  [[nodiscard]] LineSums sums() const { return {span_of<SumPair>(sums_)}; }
  /// Collective.
  void sweep(const OptimizerState& state, const Tables& tables, const Batch& batch,
             const PassKind& pass) const;

 private:
  struct Member {
    Range chunks;
    bool counts;  ///< false where another replica's equal terms are summed
    LineTerms terms;
  };

  std::int64_t slice_chunks_;
  std::vector<Member> members_;
  Buffer terms_;
  DeviceArray<double> partials_;
  DeviceArray<SumPair> sums_;
};

}  // namespace fusestep::detail
