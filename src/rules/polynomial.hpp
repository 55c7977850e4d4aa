// SPDX-License-Identifier: Apache-2.0
#pragma once

namespace fusestep::detail {

/// One Newton-Schulz iteration multiplies X by a I + b A + c A A, where A = X X^T.
template <class Real>
struct Polynomial {
  Real a, b, c;
};

}  // namespace fusestep::detail
