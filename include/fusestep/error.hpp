// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <stdexcept>

namespace fusestep {

/// Every failure but a std::bad_alloc of the host's own tables. The text names the tensor or
/// option, the value found and the value expected. A call that throws has changed nothing.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace fusestep
