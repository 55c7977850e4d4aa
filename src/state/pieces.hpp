// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "exchange/exchange.hpp"
#include "state/tensor_list.hpp"

#include <cstddef>

namespace fusestep::detail {

/// For the pieces among the tensors from `first` on: checks that the ranks' blocks cover each
/// tensor once, and tells the list of those that several ranks hold. Collective.
void match_pieces(const Exchange& exchange, TensorList& list, std::size_t first);

}  // namespace fusestep::detail
