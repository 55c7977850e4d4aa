// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/files/reader.hpp"

#include <map>
#include <string>

namespace fusestep::detail::hdf5 {

/// Each array's norm, by its path in the file.
using Norms = std::map<std::string, double>;

/// The Euclidean norm of every array. Call `reader.verify()` first.
Norms read_norms(Reader& reader, const Catalog& catalog);

}  // namespace fusestep::detail::hdf5
