// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <string>

namespace fusestep::detail::hdf5 {

/// Copies an edited checkpoint to a new file, with checksums that fit it as it now is.
void reseal(const std::string& path, const std::string& copy);

}  // namespace fusestep::detail::hdf5
