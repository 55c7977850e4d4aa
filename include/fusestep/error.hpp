// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <stdexcept>

namespace fusestep {

/// The exception that FuseStep throws. Its text names the tensor or option, the value found and the
/// value expected. A call that throws has changed nothing, unless it is a load whose text says
/// otherwise. Running out of host memory may throw std::bad_alloc instead.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace fusestep
