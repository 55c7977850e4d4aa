// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/data_type.hpp>

namespace fusestep::detail {

/// For host code: converts integers of any type. If they are `logical`, all but 0 become 1.
template <class Real>
void widen_integers(DataType type, const void* integers, int n, bool logical, Real* values);

}  // namespace fusestep::detail
