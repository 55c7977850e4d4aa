// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "checkpoint/reader.hpp"

#include <map>
#include <string>

namespace fusestep::detail::checkpoint {

/// By path.
using Norms = std::map<std::string, double>;

/// The Euclidean norm of every array. Reading them all also verifies them.
Norms read_norms(const Reader& reader);

}  // namespace fusestep::detail::checkpoint
