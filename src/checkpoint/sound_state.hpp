// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/bytes/slice.hpp"
#include "state/state_access.hpp"

#include <memory>

namespace fusestep::detail {

/// Makes a save of this slice throw if the run cannot go on from it: if a moment is not finite, or
/// a weight is NaN. Frozen cells may hold anything, and so may the sum of a window.
void require_sound_state(hdf5::Slice& slice, std::shared_ptr<const StateAccess> access,
                         TensorArray array);

}  // namespace fusestep::detail
