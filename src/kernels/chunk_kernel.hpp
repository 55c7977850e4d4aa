// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/launch.hpp"
#include "tables.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Runs `pass.run<Real>(walk, tables, chunk index)` in each chunk's arithmetic type.
template <class Pass>
struct ChunkKernel : Pass {
  Tables tables;
  std::int64_t first_chunk;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const std::int64_t index = first_chunk + item;
    if (tables.tensors[tables.chunks[index].tensor].weight_type == DataType::float64) {
      this->template run<double>(walk.template of<double>(), tables, index);
    } else {
      this->template run<float>(walk, tables, index);
    }
  }
};

template <class Pass>
void launch_over_chunks(const Device& device, const Tables& tables, Range chunks,
                        const Pass& pass) {
  launch_walk(device, chunks.size(), ChunkKernel<Pass>{pass, tables, chunks.begin},
              tables.chunks.data + chunks.begin);
}

}  // namespace fusestep::detail
