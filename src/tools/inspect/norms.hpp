// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/reader.hpp"

#include <map>
#include <string>

namespace fusestep::detail::hdf5 {

/// By path.
using Norms = std::map<std::string, double>;

/// The Euclidean norm of every array. Reading them all also verifies them.
Norms read_norms(Reader& reader, const Catalog& catalog);

}  // namespace fusestep::detail::hdf5
