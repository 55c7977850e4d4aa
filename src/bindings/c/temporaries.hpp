// SPDX-License-Identifier: Apache-2.0
#pragma once

// A Fortran compiler passes a section to an explicit-shape argument as a temporary copy, and frees
// that on return. Nothing shows this while the copy lives, but afterwards it often does.

#include <fusestep/group.hpp>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace fusestep::detail {

/// Where an array lies in the host's memory, with its name for an error.
struct NamedArray {
  std::string what;
  std::uintptr_t begin;
  std::size_t bytes;
};
using NamedArrays = std::vector<NamedArray>;

/// Both leave out what cannot be a temporary copy.
void note_array(NamedArrays& arrays, const AnyView& view, const std::string& what);
void note_arrays(NamedArrays& arrays, const GroupDescription::Tensor& tensor);

/// Throws for an array that has surely been freed. Call it before anything else is allocated.
void refuse_freed(const NamedArrays& arrays);

}  // namespace fusestep::detail
