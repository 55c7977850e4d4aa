// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "model.hpp"

#include <functional>

namespace bench {

/// An AdamW step on an fp32 model as one would write it with Kokkos Kernels: five calls a tensor.
std::function<void()> composed_adamw(const Model& model, const fusestep::Adam& settings);

}  // namespace bench
