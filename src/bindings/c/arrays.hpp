// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/fusestep.h>
#include <fusestep/any_view.hpp>

#include <string>

namespace fusestep::detail {

/// Null gives no View. An error begins with `what`.
AnyView view_of(const fusestep_array* array, const std::string& what);
AnyView view_of(const fusestep_array* array, const char* tensor, const char* role);
/// For a bound or a mask. A profile along one axis is repeated along the weight's other axes.
AnyView view_of_cells(const fusestep_array* array, const fusestep_array& weight, bool is_piece,
                      const std::string& what);

}  // namespace fusestep::detail
