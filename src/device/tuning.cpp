// SPDX-License-Identifier: Apache-2.0
#include "device/tuning.hpp"

namespace fusestep::detail {

[[gnu::weak]] Tuning default_tuning() { return {}; }

}  // namespace fusestep::detail
