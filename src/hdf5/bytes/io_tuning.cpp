// SPDX-License-Identifier: Apache-2.0
#include "hdf5/bytes/io_tuning.hpp"

namespace fusestep::detail::hdf5 {

[[gnu::weak]] IoTuning io_tuning() { return {}; }

}  // namespace fusestep::detail::hdf5
