// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/runtime.hpp"
#include "device.hpp"

// At the first launch from each source file, Kokkos copies to the device and waits, which would end
// the capture of a graph. So the process's first launch also runs an empty kernel from every file.

namespace fusestep::detail {

/// Registers a source file's empty kernel. Returns true, so that a static initialiser can call it.
bool add_first_launch(void (*launch)(const backend::Space&));
void make_first_launches(const Device& device);

}  // namespace fusestep::detail
