// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/catalog.hpp"
#include "tools/inspect/norms.hpp"

#include <iosfwd>
#include <string>
#include <string_view>

namespace fusestep::detail::hdf5 {

/// A JSON string. A byte that is not part of UTF-8 becomes the replacement character.
std::string quote(std::string_view text);

/// For people: each optimizer's counts, settings and table of tensors, then the caller's entries.
void print_text(std::ostream& out, const Catalog& catalog, const Norms& norms);
/// For programs: the file's tree as nested objects.
void print_json(std::ostream& out, const Catalog& catalog, const Norms& norms);

}  // namespace fusestep::detail::hdf5
