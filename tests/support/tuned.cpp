// SPDX-License-Identifier: Apache-2.0
#include "support/tuned.hpp"

namespace fusestep {

detail::Tuning& test::current_tuning() {
  static detail::Tuning tuning;
  return tuning;
}

detail::Tuning detail::default_tuning() { return test::current_tuning(); }

}  // namespace fusestep
