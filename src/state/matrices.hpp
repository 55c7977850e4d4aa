// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "linalg/blocks.hpp"
#include "plan/layout.hpp"
#include "plan/owners.hpp"

#include <fusestep/group.hpp>
#include <fusestep/rule_declaration.hpp>

#include <cstdint>
#include <string_view>

// A tensor as the matrices and blocks that Muon and SOAP work on.

namespace fusestep::detail {

std::string_view name_of(Matrices matrices);

/// The numbering of matrices and columns does not depend on the order of the axes in memory.
BlockGrid block_grid_of(const Layout& layout, Matrices matrices, std::int64_t max_block_size);

/// Of an array with one of the extents of blocks. Its first three axes count the matrices, the
/// blocks along the rows and those along the columns.
Layout layout_of_blocks(const BlockGrid& grid, Extent extent);

/// It may be cut between panels, at multiples of `chunk_size`.
MatrixJob job_of(const BlockGrid& grid, double cost_of_block, std::int64_t chunk_size);

}  // namespace fusestep::detail
