// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "state/tensor_entry.hpp"

#include <cstddef>
#include <functional>

namespace fusestep::detail {

struct OptimizerState;

/// Room for the bits of the weights that this rank owns, in the device's memory. All is local.
class WeightCopy {
 public:
  WeightCopy() = default;
  /// For the tensors that are `wanted`. It copies nothing yet.
  WeightCopy(const OptimizerState& state, bool with_masters,
             const std::function<bool(const TensorEntry&)>& wanted);

  void take(const OptimizerState& state) const { move(state, false); }
  void put_back(const OptimizerState& state) const { move(state, true); }

 private:
  void move(const OptimizerState& state, bool goes_back) const;

  bool with_masters_ = false;
  Buffer bits_{};
  DeviceArray<std::byte*> starts_{};  // of each tensor
};

}  // namespace fusestep::detail
